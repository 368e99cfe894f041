"""Qwen3-Next, Qwen3.5 and its successors: hybrids of Gated DeltaNet (GDN) layers and attention with an output gate."""

from dataclasses import dataclass, replace
from typing import Any, Self

from loramux.base_model.config import FULL, RECURRENT, Family, ModelConfig, MoEConfig
from loramux.base_model.models.llama import standard_attention, standard_mlp
from loramux.base_model.specs.layers import AttentionSpec, LayerSpec, MlpSpec, MoESpec
from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split

GDN_NORM = "linear_attn.norm"


@dataclass(frozen=True)
class GDNSpec:
    """Gated DeltaNet, a linear attention with a recurrent state in place of a KV cache."""

    at: str
    hidden: int
    norm: str
    key_heads: int
    heads: int  # of values
    key_width: int
    width: int
    taps: int  # of the convolution

    def linear_specs(self) -> list[LinearSpec]:
        at, heads, values = self.at, self.heads, self.heads * self.width
        channels = self.key_heads * self.key_width, self.key_heads * self.key_width, values
        widths = {"qkv": sum(channels), "z": values, "b": heads, "a": heads}
        slices = tuple(Slice(f"{at}.in_proj_{name}", width) for name, width in widths.items())
        norm = Slice(f"{at}.norm", self.width)
        tensors = (f"{at}.conv1d.weight", channels), (f"{at}.A_log", (heads,)), (f"{at}.dt_bias", (heads,))
        return [
            LinearSpec(
                UNNUMBERED, "qkv", self.hidden, slices, False, self.norm, other_norms=(norm,), unquantized=slices[2:],
                sections=(*channels, values, heads, heads), head_tensors=tensors,
            ),
            LinearSpec(UNNUMBERED, "out", values, (Slice(f"{at}.out_proj", self.hidden),), False),
        ]  # fmt: skip

    def shard(self, split: Split) -> Self:
        if split.whole_attention:
            return self
        heads = split.heads(self.heads, "DeltaNet value heads")
        return replace(self, heads=heads, key_heads=split.kv_heads(self.key_heads, "DeltaNet key heads"))


@dataclass(frozen=True)
class GroupedGDNSpec(GDNSpec):
    """Qwen3-Next's, with two modules for the projections. In each, all that belongs to one key head lies together."""

    def linear_specs(self) -> list[LinearSpec]:
        inputs, out = super().linear_specs()
        qkv, z, b, a = inputs.widths
        slices = Slice(f"{self.at}.in_proj_qkvz", qkv + z), Slice(f"{self.at}.in_proj_ba", b + a)
        return [replace(inputs, slices=slices, unquantized=slices[1:], sections=()), out]

    def shard(self, split: Split) -> Self:
        """No two ranks can share a key head, as its rows lie with those of all its value heads."""
        if not split.whole_attention:
            split.heads(self.key_heads, "DeltaNet key heads")
        return super().shard(split)


@dataclass(frozen=True)
class GatedAttentionSpec(AttentionSpec):
    """Attention with an output gate. In q_proj's output, each head's query is followed by its gates."""

    def linear_specs(self) -> list[LinearSpec]:
        qkv, out = super().linear_specs()
        q, *others = qkv.slices
        return [replace(qkv, slices=(q._replace(width=2 * q.width), *others), gated=True), out]


@dataclass(frozen=True)
class GatedMoESpec:
    """An MoE whose shared expert is weighed by the sigmoid of one more projection."""

    sparse: MoESpec
    gate: str

    def linear_specs(self) -> list[LinearSpec]:
        gate = (Slice(self.gate, 1),)
        return [
            *self.sparse.linear_specs(),
            LinearSpec(UNNUMBERED, "out", self.sparse.each.hidden, gate, False, unquantized=gate),
        ]

    def shard(self, split: Split) -> Self:
        """Every rank has the gate, and weighs its own part of the shared expert by it."""
        return replace(self, sparse=self.sparse.shard(split))


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    at, mlp = f"model.layers.{layer}", standard_mlp(config, layer)
    linear = config.stated.layer_types[layer] == RECURRENT
    mixer = _gdn(config.stated, at) if linear else GatedAttentionSpec(**vars(standard_attention(config, layer)))
    if isinstance(mlp, MlpSpec):
        return mixer, mlp
    shared = MlpSpec(f"{at}.mlp.shared_expert", config.hidden, config.stated.shared_expert_intermediate_size)
    return mixer, GatedMoESpec(replace(mlp, shared=shared), f"{at}.mlp.shared_expert_gate")


def _next_layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    mixer, mlp = _layer(config, layer)
    return GroupedGDNSpec(**vars(mixer)) if isinstance(mixer, GDNSpec) else mixer, mlp


def _sizes(c: Any) -> tuple[int, int, int, int]:
    return c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim, c.linear_value_head_dim


def _gdn(c: Any, at: str) -> GDNSpec:
    return GDNSpec(f"{at}.linear_attn", c.hidden_size, f"{at}.input_layernorm", *_sizes(c), c.linear_conv_kernel_dim)


def _fault(c: Any) -> str | None:
    if min(*_sizes(c), c.linear_conv_kernel_dim - 1) > 0 and c.linear_num_value_heads % c.linear_num_key_heads == 0:
        return None
    return (
        "DeltaNet's sizes must be positive, linear_num_value_heads a multiple of linear_num_key_heads, and "
        "linear_conv_kernel_dim at least 2. Correct config.json."
    )


def _experts(c: Any) -> MoEConfig:
    layers, shared = tuple(range(c.num_hidden_layers)), c.shared_expert_intermediate_size
    return MoEConfig(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, layers, shared_width=shared)


def sparse_layers(c: Any) -> tuple[int, ...]:
    every = range(c.decoder_sparse_step - 1, c.num_hidden_layers, c.decoder_sparse_step)
    return tuple(layer for layer in every if layer not in c.mlp_only_layers and c.num_experts)


def qwen3_experts(c: Any) -> MoEConfig:
    return MoEConfig(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, sparse_layers(c), c.norm_topk_prob)


def _next_experts(c: Any) -> MoEConfig:
    return qwen3_experts(c)._replace(shared_width=c.shared_expert_intermediate_size)


QWEN3_5 = Family(
    head_norms=True,
    norm_offset=1.0,
    plain_norms=(GDN_NORM,),
    partial_rotary=True,
    layer=_layer,
    layer_types=(FULL, RECURRENT),
    unused=lambda _: ("mtp.",),  # the layer that drafts further tokens
    fault=_fault,
)
QWEN3_5_MOE = replace(QWEN3_5, experts=_experts)
QWEN3_NEXT = replace(QWEN3_5, experts=_next_experts, layer=_next_layer)
