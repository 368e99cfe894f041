"""A PEFT folder, opened and checked against the base's shapes. No tensor's values are read for that."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.models.registry import WITH_VISION
from loramux.base_model.specs.linear import EMBEDDING, HEAD
from loramux.base_model.transformers_backend.spec import TransformersSpec
from loramux.lora.adapter import AdapterRejected, Pair, quote
from loramux.lora.embedding_head import SPARE_COLUMNS
from loramux.lora.peft import layer_embedding
from loramux.lora.peft.config import AdapterConfig, read_adapter_config
from loramux.lora.peft.experts import refuse_unserved, unstack
from loramux.lora.peft.files import adapter_files
from loramux.lora.peft.heads import SavedHead, take_head
from loramux.lora.peft.keys import Role, SavedModule, group_by_module, medium_of
from loramux.lora.peft.patterns import match_patterns
from loramux.lora.peft.shapes import SAME_RUN, check_complete, check_fit, expected_shapes, factors
from loramux.lora.peft.tensors import largest_value, read_tensors
from loramux.lora.peft.tower import tower_shapes
from loramux.lora.peft.transformers_modules import by_our_names, refuse_added_tokens
from loramux.lora.threads import Map, in_turn

SORTED_PATTERNS = "PEFT before 0.22 sorts a pattern's keys when it saves; put them back in the order of training."


@dataclass(frozen=True)
class SavedAdapter:
    """A checked PEFT folder, with its tensors still as the file has them."""

    config: AdapterConfig
    modules: dict[str, SavedModule]  # by their paths in the base, fused ones included
    pairs: dict[str, Pair]  # likewise. The embedding's maps a one-hot token to its row
    tokens: dict[str, list[int]]  # for EMBEDDING and HEAD: the rows that Role.TOKENS replaces
    vocab_size: int
    head: SavedHead | None

    @property
    def has_lm_head(self) -> bool:
        """A classifier has its own in that place."""
        return self.head is None or self.head.file is not None

    @property
    def rank(self) -> int:
        return max((pair.rank for pair in self.pairs.values()), default=0)

    def tensor(self, name: str, *roles: Role) -> Tensor | None:
        """The module's tensor for the first of these roles that it has."""
        tensors = self.modules[name].tensors if name in self.modules else {}
        return next((tensors[role] for role in roles if role in tensors), None)

    def check_values(self, dtype: torch.dtype, each: Map = in_turn) -> bool:
        """Refuse values that `dtype` cannot hold, in one pass over them. Returns False if every pair adds zero."""
        if self.head:
            for role, tensor in self.head.module.tensors.items():
                largest_value(self.head.module.keys[role], tensor, torch.float32)

        def moves(name: str) -> bool:
            module = self.modules[name]
            sizes = {role: largest_value(module.keys[role], tensor, dtype) for role, tensor in module.tensors.items()}
            return bool(name in self.pairs and self.pairs[name].scale) and all(sizes[role] for role in factors(name))

        return any(each(moves, self.modules)) or not self.pairs


def open_adapter(folder: Path, checkpoint: Checkpoint, max_rank: int) -> SavedAdapter:
    try:
        _, weights, *_ = adapter_files(entry.name for entry in folder.iterdir())
        config = read_adapter_config(folder)
        tensors = read_tensors(folder / weights)
    except OSError as error:
        raise AdapterRejected(f"Cannot read the adapter: {error}. Check the path and its permissions.") from error
    modules = _served_modules(tensors, checkpoint.config)
    if not modules:
        raise AdapterRejected(
            f"{weights} holds no tensors, as happens when a sharded or compiled model is saved without unwrapping it. "
            "Save the adapter again with the trainer's save_model()."
        )
    if checkpoint.config.experts:
        refuse_unserved(modules)
    layer_embedding.refuse_changed(modules, checkpoint.config)
    expected = expected_shapes(checkpoint)
    head = take_head(modules, folder, config, checkpoint.config)
    if head and not head.file:
        del expected[HEAD]
    if vision := checkpoint.config.vision:  # an adapter of the text model alone lacks even what modules_to_save names
        expected |= tower_shapes(modules, vision)
    sizes = check_fit(modules, expected, config, checkpoint.config)
    check_complete(modules, config, expected)
    modules = unstack(modules, checkpoint.linear_specs, config)
    tokens = _token_indices(modules, config, checkpoint.config.tied)
    vocabularies = {size["vocabulary"] for size in sizes.values() if "vocabulary" in size}
    vocab_size = _vocab_size(vocabularies, tokens, checkpoint.config.vocab_size)
    layer_embedding.refuse_added(vocab_size, checkpoint.config)
    for spec in checkpoint.config.layer_specs_of(TransformersSpec):
        refuse_added_tokens(vocab_size - checkpoint.config.vocab_size, spec)
    return SavedAdapter(config, modules, _pairs(modules, config, max_rank), tokens, vocab_size, head)


def _served_modules(tensors: dict[str, Tensor], base: ModelConfig) -> dict[str, SavedModule]:
    """Those that run here. A target such as q_proj names a tower's modules too, and ones that never run."""
    multimodal = base.model_type in (*WITH_VISION, *WITH_VISION.values())
    ignored = ("audio",) if base.vision else ("audio", "vision") if multimodal else ()
    text = {key: tensor for key, tensor in tensors.items() if not (ignored and medium_of(key) in ignored)}
    if tensors and not text:
        raise AdapterRejected(
            f"The adapter changes only the {' or '.join(ignored)} tower, which this base does not run. "
            "Train it on the language model."
        )
    modules, unused = group_by_module(text), base.family.unused(base)
    for spec in base.layer_specs_of(TransformersSpec):
        modules = by_our_names(modules, spec)
    used = {name: module for name, module in modules.items() if not f"{name}.".startswith(unused)}
    if modules and not used:
        raise AdapterRejected(
            f"The adapter changes only modules that this model never runs, such as {quote(min(modules))}. "
            "Train it on others."
        )
    return used


def _pairs(modules: dict[str, SavedModule], config: AdapterConfig, max_rank: int) -> dict[str, Pair]:
    names = [name for name, module in modules.items() if factors(name)[0] in module.tensors]
    parameters = tuple(f".{target}" for target in config.target_parameters)
    paths = [modules[name].path for name in names]
    paths = [f"{path}.weight" if f".{path}.weight".endswith(parameters) else path for path in paths]
    ranks = match_patterns("rank_pattern", config.rank_pattern, paths, config.r)
    alphas = match_patterns("alpha_pattern", config.alpha_pattern, paths, config.lora_alpha)
    pairs = {}
    for name, path, rank, alpha in zip(names, paths, ranks, alphas, strict=True):
        a, b = (modules[name].tensors[role] for role in factors(name))
        found = a.shape[-2]
        if found > max_rank:
            raise AdapterRejected(
                f"{quote(path)} has rank {found}, above this server's limit of {max_rank}. "
                "Raise --max-rank, or train the adapter at a lower rank."
            )
        if found != rank:
            raise AdapterRejected(
                f"{quote(path)} has rank {found}, but r and rank_pattern give it {rank}, "
                f"so its scale is not known. {SAME_RUN}" + f" {SORTED_PATTERNS}" * (len(config.rank_pattern) > 1)
            )
        pairs[name] = Pair(a, b, config.scale(alpha, found))
    return pairs


def _token_indices(modules: dict[str, SavedModule], config: AdapterConfig, tied: bool) -> dict[str, list[int]]:
    listed = config.trainable_token_indices
    if isinstance(listed, list):
        listed = {EMBEDDING: listed}
    tokens: dict[str, list[int]] = {}
    for name in (EMBEDDING, HEAD):
        module = modules.get(name, SavedModule(name))
        rows = len(module.tensors.get(Role.TOKENS, ()))
        indices = next((ids for key, ids in listed.items() if name.endswith(key) or module.path.endswith(key)), [])
        if tied and (shared := tokens.get(EMBEDDING)) and indices in ([], shared):
            if not rows:  # the head shares the embedding's rows, and PEFT need not write them twice
                continue
            indices = shared
        if rows != len(indices):
            raise AdapterRejected(
                f"trainable_token_indices lists {len(indices)} tokens for {name}, but the weights hold {rows}. "
                + SAME_RUN
            )
        if rows:
            tokens[name] = indices
    return tokens


def _vocab_size(shown: set[int], tokens: dict[str, list[int]], base: int) -> int:
    """`shown` is what the tensors' shapes say. Trainable tokens saved without the whole matrices say only a minimum."""
    if len(shown) > 1:
        raise AdapterRejected(
            f"The adapter's embedding and head disagree on the size of the vocabulary: {sorted(shown)}. "
            "Resize both with resize_token_embeddings before training."
        )
    needed = max((max(indices) + 1 for indices in tokens.values()), default=0)
    size = max(shown) if shown else max(base, needed)
    if needed > size:
        raise AdapterRejected(f"trainable_token_indices names token {needed - 1} of only {size}. {SAME_RUN}")
    if abs(size - base) > SPARE_COLUMNS:
        raise AdapterRejected(
            f"The adapter's vocabulary has {size} tokens and the base's has {base}; they may differ by at most "
            f"{SPARE_COLUMNS}. If this is the base that it was trained on, merge the adapter into it with "
            "merge_and_unload() and serve the result as a base model."
        )
    return size
