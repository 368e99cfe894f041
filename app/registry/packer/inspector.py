"""Whether an adapter can be served on a base, what it changes and costs, and what its owner should be told."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from loramux.app.registry.packer.base_form import model_name
from loramux.app.registry.packer.head_settings import read_head_settings
from loramux.app.registry.packer.protocol import Summary
from loramux.app.registry.packer.text_changes import TextChanges, TextComparer
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import EMBEDDING, HEAD, LinearSpec
from loramux.base_model.specs.vision import TOWER
from loramux.lora import embedding_head as e
from loramux.lora.adapter import Adapter, quote
from loramux.lora.memory.packed import packed_size
from loramux.lora.peft.keys import Role
from loramux.lora.peft.patterns import match_patterns
from loramux.lora.peft.reader import build_adapter, replacements
from loramux.lora.peft.saved import SORTED_PATTERNS, SavedAdapter, open_adapter
from loramux.lora.score_head import SCORE
from loramux.lora.threads import Map, in_turn, side_by_side

MAX_NAME_LENGTH = 512
LARGE_TENSOR = 256 << 10  # bytes
COPY_SUFFIX = re.compile(
    r"[-_.](?:unsloth|bnb|[48]-?bit|nf4|fp8|fp16|bf16|int[48]|w\d+a\d+|(?:nv|mx)?fp4|dynamic|static|block|kv|awq|"
    r"gptq|quantized|hf)$"
)


class Inspector:
    """The check of an adapter against one base model, which gives its Summary or refuses it."""

    def __init__(self, checkpoint: Checkpoint, base_name: str, dtype: torch.dtype, max_rank: int) -> None:
        self._checkpoint, self._base_name, self._dtype, self._max_rank = checkpoint, base_name, dtype, max_rank
        self._text = TextComparer(checkpoint.folder, takes_images=bool(checkpoint.config.vision))

    def inspect(self, folder: Path) -> Summary:
        """Raises AdapterRejected. Of the base's weights it reads only those that the adapter saved a copy of."""
        return self.summarize(folder, open_adapter(folder, self._checkpoint, self._max_rank))

    def summarize(self, folder: Path, saved: SavedAdapter) -> Summary:
        each = map_for(saved)
        has_effect = saved.check_values(self._dtype, each)
        adapter = build_adapter(saved, self._checkpoint, outline=True, each=each)
        text = self._text.compare(folder)
        head = read_head_settings(folder, saved, text, self._checkpoint.config)
        name = saved.config.base_model_name_or_path[:MAX_NAME_LENGTH]
        trained_on = "".join(filter(str.isprintable, name)) or None
        warnings = self._base_warnings(trained_on) + self._text_warnings(saved, text) + _order_warnings(saved)
        if not has_effect:
            warnings.append(
                "Every low-rank update is zero, as it is before training or with lora_alpha 0. "
                "Check that this is the trained adapter."
            )
        return Summary(
            rank=saved.rank,
            modules=_changed_modules(saved, adapter),
            bytes=packed_size(adapter, self._checkpoint.linear_specs, self._dtype),
            trained_on=trained_on,
            warnings=[*warnings, *head.warnings],
            vocab_size=saved.vocab_size,
            invocation_tokens=saved.config.alora_invocation_tokens or None,
            text_files=text.files,
            has_template=text.has_template,
            kinds=_kinds(saved, adapter, self._checkpoint.linear_specs),
            head=head.head,
            head_files=head.files,
        )

    def _base_warnings(self, trained_on: str | None) -> list[str]:
        names = (self._base_name, str(self._checkpoint.folder))
        if not trained_on or model_family(trained_on) in map(model_family, names):
            return []
        return [
            f"The adapter was trained on {quote(trained_on)}, and the base is {quote(self._base_name)}. Its shapes "
            "fit, but its answers are the trained ones only if those are the same weights."
        ]

    def _text_warnings(self, saved: SavedAdapter, text: TextChanges) -> list[str]:
        if text.tokens is None and saved.vocab_size > self._checkpoint.config.vocab_size:
            return [
                "The adapter adds tokens but has no tokenizer of its own, so they cannot be written or read as text. "
                "Save the tokenizer that it was trained with into its folder."
            ]
        if text.tokens is not None and text.tokens > saved.vocab_size:
            return [
                f"The adapter's tokenizer has {text.tokens} tokens, but its weights cover {saved.vocab_size}, so a "
                "prompt that holds one of the others is refused. To use them, call resize_token_embeddings before "
                "training."
            ]
        return []


def map_for(saved: SavedAdapter) -> Map:
    """How to go through its tensors. On small ones, threads would only take the GIL from each other."""
    sizes = [tensor.nbytes for module in saved.modules.values() for tensor in module.tensors.values()]
    return side_by_side if sum(sizes) >= LARGE_TENSOR * len(sizes) else in_turn


def model_family(name: str) -> str:
    """A model's name without its owner or folder, and without the suffixes of mirrors and quantized copies."""
    family = model_name(name).removeprefix("meta-")
    while suffix := COPY_SUFFIX.search(family):
        family = family[: suffix.start()]
    return re.sub(r"[-_.]", "", family)


def _order_warnings(saved: SavedAdapter) -> list[str]:
    pattern = saved.config.alpha_pattern
    version = [int(part) for part in re.findall(r"\d{1,9}", saved.config.peft_version)[:2]]
    if version >= [0, 22] or list(pattern) != sorted(pattern):
        return []
    paths = [saved.modules[name].path for name in saved.pairs]
    first, last = (
        match_patterns("alpha_pattern", keys, paths, 0) for keys in (pattern, dict(reversed(pattern.items())))
    )
    if first == last:
        return []
    return [f"Several keys of alpha_pattern match one module, and the first is used. {SORTED_PATTERNS}"]


def _changed_modules(saved: SavedAdapter, adapter: Adapter) -> list[str]:
    """A saved matrix of the text model counts only if it differs from the base's."""
    names = {name for name, ids in ((EMBEDDING, e.EMBED_IDS), (HEAD, e.HEAD_IDS)) if ids in adapter.extras}
    for name, module in saved.modules.items():
        if name in saved.pairs or name.startswith(TOWER) or any(tensor.ndim == 1 for tensor in module.tensors.values()):
            names.add(name)
    if saved.head:
        names.add("v_head" if saved.head.file else SCORE)
    return sorted({name.rpartition(".")[2] for name in names})


def _kinds(saved: SavedAdapter, adapter: Adapter, specs: Sequence[LinearSpec]) -> list[str]:
    config = saved.config
    routers = {spec.slices[0].module for spec in specs if spec.kind == "router"}
    present = {
        "LoRA": saved.pairs and not (config.use_rslora or config.use_dora or config.alora_invocation_tokens),
        "rsLoRA": config.use_rslora,
        "aLoRA": config.alora_invocation_tokens,
        "per-module ranks or alphas": config.rank_pattern or config.alpha_pattern,
        "LoRA biases": any(Role.B_BIAS in module.tensors for module in saved.modules.values()),
        "on experts": any(".experts." in name for name in saved.pairs),
        "on the vision tower": any(name.startswith(TOWER) for name in saved.pairs),
        "on the router": not routers.isdisjoint(saved.pairs),
    }
    return [kind for kind, found in present.items() if found] + replacements(saved, adapter)
