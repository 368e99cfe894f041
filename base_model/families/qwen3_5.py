"""Qwen3.5 and its successors: most layers mix tokens by Gated DeltaNet, and the rest by attention with a gate."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loramux.base_model.families.family import Experts, Family
from loramux.base_model.parts import Attention, Mlp, Part, Sparse, standard_attention, standard_mlp
from loramux.base_model.sites import UNNUMBERED, Site, Slice

if TYPE_CHECKING:
    from loramux.base_model.config import ModelConfig

LINEAR = "linear_attention"
DELTA_NORM = "linear_attn.norm"


@dataclass(frozen=True)
class DeltaNet:
    at: str
    hidden: int
    norm: str
    key_heads: int
    heads: int  # of values
    key_width: int
    width: int
    taps: int  # of the convolution

    def sites(self) -> list[Site]:
        at, values = self.at, self.heads * self.width
        widths = {"qkv": 2 * self.key_heads * self.key_width + values, "z": values, "b": self.heads, "a": self.heads}
        slices = tuple(Slice(f"{at}.in_proj_{name}", width) for name, width in widths.items())
        norm = Slice(f"{at}.norm", self.width)
        return [
            Site(UNNUMBERED, "qkv", self.hidden, slices, False, self.norm, other_norms=(norm,), unquantized=slices[2:]),
            Site(UNNUMBERED, "out", values, (Slice(f"{at}.out_proj", self.hidden),), False),
        ]


@dataclass(frozen=True)
class GatedAttention(Attention):
    """In q_proj's output, each head's query is followed by the gates of what it attends to."""

    def sites(self) -> list[Site]:
        qkv, out = super().sites()
        q, *others = qkv.slices
        return [replace(qkv, slices=(q._replace(width=2 * q.width), *others), gated=True), out]


@dataclass(frozen=True)
class GatedShared:
    """A mixture whose shared expert is weighed by the sigmoid of one more projection."""

    sparse: Sparse
    gate: str

    def sites(self) -> list[Site]:
        gate = (Slice(self.gate, 1),)
        return [*self.sparse.sites(), Site(UNNUMBERED, "out", self.sparse.each.hidden, gate, False, unquantized=gate)]


def _layer(config: "ModelConfig", layer: int) -> tuple[Part, ...]:
    at, mlp = f"model.layers.{layer}", standard_mlp(config, layer)
    linear = config.stated.layer_types[layer] == LINEAR
    mixer = _delta_net(config.stated, at) if linear else GatedAttention(**vars(standard_attention(config, layer)))
    if isinstance(mlp, Mlp):
        return mixer, mlp
    shared = Mlp(f"{at}.mlp.shared_expert", config.hidden, config.stated.shared_expert_intermediate_size)
    return mixer, GatedShared(replace(mlp, shared=shared), f"{at}.mlp.shared_expert_gate")


def _sizes(c: Any) -> tuple[int, int, int, int]:
    return c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim


def _delta_net(c: Any, at: str) -> DeltaNet:
    return DeltaNet(f"{at}.linear_attn", c.hidden_size, f"{at}.input_layernorm", *_sizes(c), c.linear_conv_kernel_dim)


def _fault(c: Any) -> str | None:
    if min(*_sizes(c), c.linear_conv_kernel_dim - 1) > 0 and c.linear_num_value_heads % c.linear_num_key_heads == 0:
        return None
    return (
        "DeltaNet's sizes must be positive, linear_num_value_heads a multiple of linear_num_key_heads, and "
        "linear_conv_kernel_dim at least 2. Correct config.json."
    )


def _experts(c: Any) -> Experts:
    layers, shared = tuple(range(c.num_hidden_layers)), c.shared_expert_intermediate_size
    return Experts(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, layers, shared_width=shared)


QWEN3_5 = Family(
    head_norms=True,
    norm_offset=1.0,
    plain_norms=(DELTA_NORM,),
    partial_rotary=True,
    layer=_layer,
    layer_types=("full_attention", LINEAR),
    unused=lambda _: ("mtp.",),  # the layer that drafts further tokens
    fault=_fault,
)
QWEN3_5_MOE = replace(QWEN3_5, experts=_experts)
