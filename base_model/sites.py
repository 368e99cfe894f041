"""A model's projections as data. This is all that adapters know of the model."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from loramux.base_model.config import ModelConfig
from loramux.base_model.families import LLAMA, Family

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
VISION = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)\.")  # which text never passes through
_TEXT_MODEL = re.compile(r"^(?:language_model\.model\.|model\.language_model\.)")


def decoder_name(stored: str) -> str:
    """What a text-only checkpoint calls a tensor or module, which one with a vision tower nests deeper."""
    return _TEXT_MODEL.sub("model.", stored).removeprefix("language_model.")


class Slice(NamedTuple):
    module: str  # its path in transformers, such as model.layers.0.self_attn.k_proj
    width: int


@dataclass(frozen=True)
class Site:
    """One product of the decoder. Projections that read the same input lie side by side in its output."""

    index: int  # its place in `list_sites`
    kind: str  # qkv, out, gate_up or down
    inputs: int
    slices: tuple[Slice, ...]
    has_bias: bool
    norm: str | None = None  # the module that normalizes its input
    fused_module: str | None = None  # what checkpoints and adapters that fuse the slices call them
    output_norms: tuple[Slice, ...] = ()  # one for each of its first slices, over groups of that many columns

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.width for part in self.slices)

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    @property
    def norm_size(self) -> int:
        """Of an adapter's norm vector: the weights for the inputs, then those of `output_norms`."""
        return self.inputs + sum(norm.width for norm in self.output_norms)


def list_sites(config: ModelConfig, family: Family = LLAMA) -> list[Site]:
    """qkv, o, gate-up and down of each layer, in the order that they run."""
    hidden, wide = config.hidden, config.intermediate
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv_bias, out_bias = (config.attention_bias if b is None else b for b in (family.qkv_bias, family.out_bias))
    sites: list[Site] = []
    for layer in range(config.layers):
        at, n = f"model.layers.{layer}", len(sites)
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        qkv = Slice(f"{attention}.q_proj", q), Slice(f"{attention}.k_proj", kv), Slice(f"{attention}.v_proj", kv)
        gate_up = Slice(f"{mlp}.gate_proj", wide), Slice(f"{mlp}.up_proj", wide)
        heads = tuple(Slice(f"{attention}.{x}_norm", config.head_dim) for x in "qk" if family.head_norms)
        after = tuple(Slice(f"{at}.{name}", hidden) for name in family.post_norms or ())
        sites += [
            Site(n, "qkv", hidden, qkv, qkv_bias, f"{at}.input_layernorm", f"{attention}.qkv_proj", heads),
            Site(n + 1, "out", q, (Slice(f"{attention}.o_proj", hidden),), out_bias, output_norms=after[:1]),
            Site(n + 2, "gate_up", hidden, gate_up, config.mlp_bias, f"{at}.{family.mlp_norm}", f"{mlp}.gate_up_proj"),
            Site(n + 3, "down", wide, (Slice(f"{mlp}.down_proj", hidden),), config.mlp_bias, output_norms=after[1:]),
        ]
    return sites
