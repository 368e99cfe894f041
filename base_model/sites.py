"""A model's projections as data. This is all that adapters know of the model."""

import re
from dataclasses import dataclass
from typing import NamedTuple

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
UNNUMBERED = -1
TOWERS = re.compile(  # the parts of a multimodal model that text never passes through
    r"(?:model\.)?(?:visual|(?:vision|audio)_tower|multi_modal_projector|embed_(?:vision|audio)|vision_embedder)\."
)
_TEXT_MODEL = re.compile(r"^(?:language_model\.model\.|model\.language_model\.)")
_UNPREFIXED = re.compile(r"^(?=layers\.|embed_tokens|norm\.|per_layer_)")  # as `AutoModel` saves an embedding model
_EXPERT_NAMES = {  # Mixtral's and Granite's
    re.compile(r"\.block_sparse_moe\."): ".mlp.",
    re.compile(r"(?<=\d\.)w1\b"): "gate_proj",
    re.compile(r"(?<=\d\.)w3\b"): "up_proj",
    re.compile(r"(?<=\d\.)w2\b"): "down_proj",
    re.compile(r"\.mlp\.router(?:\.layer)?\b"): ".mlp.gate",
    re.compile(r"\.mlp\.input_linear\b"): ".mlp.experts.gate_up_proj",
    re.compile(r"\.mlp\.output_linear\b"): ".mlp.experts.down_proj",
}
# transformers 5 holds a stack as a bare parameter, and what goes with it as others beside that.
_BARE_STACK = re.compile(r"(\.experts\.(?:gate_up|down)_proj)(?:_(bias|blocks|scales)$|(?!\.))")


def decoder_name(stored: str) -> str:
    """Our name for a stored tensor. A checkpoint with a vision tower nests them deeper."""
    name = module_name(_UNPREFIXED.sub("model.", _TEXT_MODEL.sub("model.", stored).removeprefix("language_model.")))
    return _BARE_STACK.sub(lambda found: f"{found[1]}.{found[2] or 'weight'}", name)


def module_name(stored: str) -> str:
    """With the parts of a mixture of experts named as in Qwen's checkpoints."""
    if ".block_sparse_moe." in stored:
        for pattern, name in _EXPERT_NAMES.items():
            stored = pattern.sub(name, stored)
    return stored


def of_expert(module: str, expert: int) -> str:
    """One expert's module, for a slice of a site of experts."""
    parent, _, projection = module.rpartition(".")
    return f"{parent}.{expert}.{projection}"


class Slice(NamedTuple):
    module: str  # its path in transformers, such as model.layers.0.self_attn.k_proj
    width: int


@dataclass(frozen=True)
class Site:
    """One product of the decoder. Projections that read the same input lie side by side in its output."""

    index: int  # its place in `ModelConfig.sites`
    kind: str  # qkv, out, router, gate_up, down, or absorbed where attention applies it with no product of its own
    inputs: int
    slices: tuple[Slice, ...]
    has_bias: bool
    norm: str | None = None  # the module that normalizes its input
    fused_module: str | None = None  # what checkpoints and adapters that fuse the slices call them
    output_norms: tuple[Slice, ...] = ()  # one for each of its first slices, over groups of that many columns
    experts: int = 0  # how many have these slices. `fused_module` then names the parameter that stacks them all
    bare_norms: bool = False  # whether the slices past `output_norms` are normalized alike, with no weight
    output_scale: float = 1.0  # multiplies the product before `output_norms`
    other_norms: tuple[Slice, ...] = ()  # beside no product. Its block runs them, through `VariantJoints.normalize`
    interleaved: bool = False  # as gpt-oss's stacks: [experts, inputs, outputs], where the slices' outputs alternate
    gated: bool = False  # in the first slice, each group of `output_norms` is followed by as many gates
    unquantized: tuple[Slice, ...] = ()  # those that `--quantize` leaves alone

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.width for part in self.slices)

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    @property
    def norm_size(self) -> int:
        """Of an adapter's norm vector: the weights for the inputs, then those of `output_norms` and `other_norms`."""
        return self.other_norm_start(len(self.other_norms))

    def other_norm_start(self, place: int) -> int:
        return self.inputs + sum(norm.width for norm in (*self.output_norms, *self.other_norms[:place]))
