"""A PEFT folder, opened and checked against the base's shapes. No tensor's values are read for that."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.config import ModelConfig
from loramux.base_model.families import WITH_VISION
from loramux.base_model.sites import EMBEDDING, FINAL_NORM, HEAD, Site, of_expert
from loramux.base_model.vision.shape import POSITIONS
from loramux.lora import layer_embedding
from loramux.lora.adapter import AdapterRejected, Pair, quote
from loramux.lora.config import AdapterConfig, read_adapter_config, wrong_base
from loramux.lora.ends import SPARE_COLUMNS
from loramux.lora.experts import refuse_unserved, stack_names, unstack
from loramux.lora.files import CONFIG, adapter_files
from loramux.lora.keys import Role, SavedModule, Shapes, group_by_module, in_tower
from loramux.lora.patterns import match_patterns
from loramux.lora.tensors import largest_value, read_tensors
from loramux.lora.tower import flatten_convolution, tower_shapes

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SAME_RUN = f"{CONFIG} and the weights must come from the same save_pretrained call."
SORTED_PATTERNS = "PEFT before 0.22 sorts a pattern's keys when it saves; put them back in the order of training."


@dataclass(frozen=True)
class SavedAdapter:
    config: AdapterConfig
    modules: dict[str, SavedModule]  # by their paths in the base, fused ones included
    pairs: dict[str, Pair]  # likewise. The embedding's maps a one-hot token to its row
    tokens: dict[str, list[int]]  # for EMBEDDING and HEAD: the rows that Role.TOKENS replaces
    vocab_size: int

    @property
    def rank(self) -> int:
        return max((pair.rank for pair in self.pairs.values()), default=0)

    def tensor(self, name: str, *roles: Role) -> Tensor | None:
        """The module's tensor for the first of these roles that it has."""
        tensors = self.modules[name].tensors if name in self.modules else {}
        return next((tensors[role] for role in roles if role in tensors), None)

    def check_values(self, dtype: torch.dtype) -> bool:
        """Refuse values that `dtype` cannot hold, in one pass over them. Returns False if every pair adds zero."""
        moves = not self.pairs
        for name, module in self.modules.items():
            sizes = {role: largest_value(module.keys[role], tensor, dtype) for role, tensor in module.tensors.items()}
            if name in self.pairs and self.pairs[name].scale:
                moves |= all(sizes[role] for role in _factors(name))
        return moves


class _Linear(NamedTuple):
    outputs: int | str
    inputs: int
    has_bias: bool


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
    expected = _expected_shapes(checkpoint)
    if vision := checkpoint.config.vision:  # an adapter of the text model alone lacks even what modules_to_save names
        flatten_convolution(modules)
        expected |= {name: shapes for name, shapes in tower_shapes(vision).items() if name in modules}
    sizes = {name: _check_shapes(module, expected.get(name), config) for name, module in modules.items()}
    _check_complete(modules, config, expected)
    modules = unstack(modules, checkpoint.sites, config)
    tokens = _token_indices(modules, config, checkpoint.config.tied)
    vocabularies = {size["vocabulary"] for size in sizes.values() if "vocabulary" in size}
    vocab_size = _vocab_size(vocabularies, tokens, checkpoint.config.vocab_size)
    layer_embedding.refuse_added(vocab_size, checkpoint.config)
    return SavedAdapter(config, modules, _pairs(modules, config, max_rank), tokens, vocab_size)


def _served_modules(tensors: dict[str, Tensor], base: ModelConfig) -> dict[str, SavedModule]:
    """Those that run here. A target such as q_proj names a tower's modules too, and ones that never run."""
    blind = base.model_type in (*WITH_VISION, *WITH_VISION.values()) and not base.vision
    text = {key: tensor for key, tensor in tensors.items() if not (blind and in_tower(key))}
    if tensors and not text:
        raise AdapterRejected(
            "The adapter changes only the vision tower or the audio one, and only text is served. "
            "Train it on the language model."
        )
    modules, unused = group_by_module(text), base.family.unused(base)
    used = {name: module for name, module in modules.items() if not f"{name}.".startswith(unused)}
    if modules and not used:
        raise AdapterRejected(
            f"The adapter changes only modules that this model never runs, such as {quote(min(modules))}. "
            "Train it on others."
        )
    return used


def _factors(name: str) -> tuple[Role, Role]:
    return (Role.EMBEDDING_A, Role.EMBEDDING_B) if name in (EMBEDDING, POSITIONS) else (Role.A, Role.B)


def _expected_shapes(checkpoint: Checkpoint) -> dict[str, Shapes]:
    hidden = checkpoint.config.hidden
    linears = {HEAD: _Linear("vocabulary", hidden, False)}
    norms = {FINAL_NORM: hidden}
    experts: dict[str, Shapes] = {}
    for site in checkpoint.sites:
        if site.experts:
            experts |= _expert_shapes(site)
            continue
        linears |= {part.module: _Linear(part.width, site.inputs, site.has_bias) for part in site.slices}
        if site.fused_module:
            linears[site.fused_module] = _Linear(site.outputs, site.inputs, site.has_bias)
        if site.norm:
            norms[site.norm] = site.inputs
        norms |= dict(site.output_norms + site.other_norms)
    shapes: dict[str, Shapes] = {name: {Role.WEIGHT: (size,), Role.UNDERLYING: (size,)} for name, size in norms.items()}
    for name, (outputs, inputs, has_bias) in linears.items():
        shapes[name] = {Role.A: ("rank", inputs), Role.B: (outputs, "rank")}
        shapes[name] |= {Role.WEIGHT: (outputs, inputs), Role.UNDERLYING: (outputs, inputs)}
        shapes[name] |= dict.fromkeys([Role.B_BIAS, Role.MAGNITUDE] + [Role.BIAS] * has_bias, (outputs,))
    shapes[HEAD][Role.TOKENS] = ("tokens", hidden)
    shapes[EMBEDDING] = {role: shapes[HEAD][role] for role in (Role.WEIGHT, Role.UNDERLYING, Role.TOKENS)}
    shapes[EMBEDDING] |= {Role.EMBEDDING_A: ("rank", "vocabulary"), Role.EMBEDDING_B: (hidden, "rank")}
    shapes[EMBEDDING][Role.MAGNITUDE] = (hidden,)
    return shapes | experts


def _expert_shapes(site: Site) -> dict[str, Shapes]:
    stacked: Shapes = {Role.A: ("rank", "inputs"), Role.B: ("outputs", "rank")}  # `unstack` checks these sizes
    shapes = dict.fromkeys(stack_names(site), stacked)
    for module, width in site.slices:
        single: Shapes = {Role.A: ("rank", site.inputs), Role.B: (width, "rank")}
        shapes |= {of_expert(module, expert): single for expert in range(site.experts)}
    return shapes


def _check_shapes(module: SavedModule, expected: Shapes | None, config: AdapterConfig) -> dict[str, int]:
    """Returns the sizes that the adapter chose."""
    if expected is None:
        raise wrong_base(config, f"it changes {quote(module.path)}, which this model does not have")
    chosen: dict[str, int] = {}
    for role, tensor in module.tensors.items():
        key = module.keys[role]
        if role is Role.BIAS and role not in expected:
            raise wrong_base(config, f"it replaces {quote(key)}, and this model has no such bias")
        if role not in expected:
            raise AdapterRejected(
                f"{quote(key)} is not a tensor that can be served on {quote(module.path)}. Train the adapter "
                "with projections, embed_tokens and lm_head in target_modules, and norms in modules_to_save."
            )
        if tensor.numel() == 0:
            raise AdapterRejected(
                f"{quote(key)} is empty, as happens when DeepSpeed ZeRO-3 or FSDP saves without gathering the "
                "parameters. Gather them (stage3_gather_16bit_weights_on_model_save), and save the adapter again."
            )
        if tensor.dtype not in FLOATS:
            raise AdapterRejected(
                f"{quote(key)} is stored as {tensor.dtype}. Save the adapter in float32, bfloat16 or float16."
            )
        shape = expected[role]
        sizes = list(zip(shape, tensor.shape, strict=False))
        if tensor.ndim != len(shape) or any(isinstance(size, int) and size != n for size, n in sizes):
            needed = ", ".join(map(str, shape))
            raise wrong_base(config, f"{quote(key)} is {quote(list(tensor.shape))}, and this model needs [{needed}]")
        for size, n in sizes:
            if isinstance(size, str) and chosen.setdefault(size, n) != n:
                raise AdapterRejected(
                    f"The tensors of {quote(module.path)} disagree on its {size}: {chosen[size]} and {n}. "
                    "Save the adapter again with PeftModel.save_pretrained."
                )
    return chosen


def _check_complete(modules: dict[str, SavedModule], config: AdapterConfig, expected: dict[str, Shapes]) -> None:
    """PEFT would fill a missing tensor with its initial values, and skip one that the config does not call for."""
    for name, module in modules.items():
        held = module.tensors.keys()
        if held.isdisjoint((*_factors(name), Role.MAGNITUDE, Role.B_BIAS)):
            continue
        for role in _factors(name):
            if role not in held:
                raise AdapterRejected(
                    f"{quote(module.path)} lacks its {role.value}. Save the adapter again with "
                    "PeftModel.save_pretrained."
                )
        for role, flag in ((Role.MAGNITUDE, "use_dora"), (Role.B_BIAS, "lora_bias")):
            if (role in held) != getattr(config, flag):
                state, has = ("false", "a") if role in held else ("true", "no")
                raise AdapterRejected(f"{flag} is {state}, but {quote(module.path)} has {has} {role.value}. {SAME_RUN}")
    if copied := tuple(f".{target}" for target in config.modules_to_save):
        for name, shapes in expected.items():
            whole = name in (EMBEDDING, HEAD) or Role.A not in shapes
            missing = name not in modules or Role.WEIGHT not in modules[name].tensors
            if whole and missing and f".{name}".endswith(copied):
                raise AdapterRejected(
                    f"modules_to_save names {name}, but the weights hold no copy of it. {SAME_RUN} "
                    "If the copy was removed on purpose, remove it from modules_to_save too."
                )


def _pairs(modules: dict[str, SavedModule], config: AdapterConfig, max_rank: int) -> dict[str, Pair]:
    names = [name for name, module in modules.items() if _factors(name)[0] in module.tensors]
    parameters = tuple(f".{target}" for target in config.target_parameters)
    paths = [modules[name].path for name in names]
    paths = [f"{path}.weight" if f".{path}.weight".endswith(parameters) else path for path in paths]
    ranks = match_patterns("rank_pattern", config.rank_pattern, paths, config.r)
    alphas = match_patterns("alpha_pattern", config.alpha_pattern, paths, config.lora_alpha)
    pairs = {}
    for name, path, rank, alpha in zip(names, paths, ranks, alphas, strict=True):
        a, b = (modules[name].tensors[role] for role in _factors(name))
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
