"""Nemotron-H and Nemotron 3. Each decoder layer is one of Mamba-2, attention with no RoPE, an MLP or an MoE."""

from dataclasses import dataclass, replace
from typing import Any, Self

from loramux.base_model.config import FULL, RECURRENT, Family, ModelConfig, MoEConfig
from loramux.base_model.models.llama import standard_attention
from loramux.base_model.models.mamba import MambaSpec
from loramux.base_model.specs.layers import LayerSpec, MlpSpec, MoESpec
from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split


@dataclass(frozen=True)
class LatentMoESpec:
    """An MoE whose routed experts work on a narrower projection of the hidden state."""

    at: str
    hidden: int
    bias: bool
    sparse: MoESpec

    def linear_specs(self) -> list[LinearSpec]:
        (router, *others), latent = self.sparse.linear_specs(), self.sparse.each.hidden
        narrow, widen = Slice(f"{self.at}.fc1_latent_proj", latent), Slice(f"{self.at}.fc2_latent_proj", self.hidden)
        return [
            replace(router, inputs=self.hidden),
            *others,
            LinearSpec(UNNUMBERED, "out", self.hidden, (narrow,), self.bias),
            LinearSpec(UNNUMBERED, "out", latent, (widen,), self.bias),
        ]

    def shard(self, split: Split) -> Self:
        """Every rank has both projections whole."""
        return replace(self, sparse=self.sparse.shard(split))


def _mamba(c: Any, at: str, norm: str) -> MambaSpec:
    sizes = c.mamba_num_heads, c.mamba_head_dim, c.n_groups, c.ssm_state_size, c.conv_kernel
    limits, eps = tuple(c.time_step_limit), c.layer_norm_epsilon
    return MambaSpec(at, c.hidden_size, norm, *sizes, limits, eps, c.use_bias, c.use_conv_bias)


def _moe(c: Any, at: str, norm: str) -> MoESpec | LatentMoESpec:
    hidden, shared_width = c.hidden_size, c.moe_shared_expert_intermediate_size
    each = MlpSpec(f"{at}.experts", c.moe_latent_size or hidden, c.moe_intermediate_size, gated=False)
    shared = MlpSpec(f"{at}.shared_experts", hidden, shared_width, c.mlp_bias, gated=False)
    sparse = MoESpec(f"{at}.gate", norm, c.n_routed_experts, each, shared)
    return LatentMoESpec(at, hidden, c.mlp_bias, sparse) if c.moe_latent_size else sparse


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    at, norm, c = f"model.layers.{layer}.mixer", f"model.layers.{layer}.norm", config.stated
    kind = c.layer_types[layer]
    if kind == RECURRENT:
        return (_mamba(c, at, norm),)
    if kind == "moe":
        return (_moe(c, at, norm),)
    if kind == "mlp":
        return (MlpSpec(at, config.hidden, config.intermediate, config.mlp_bias, norm, gated=False),)
    return (replace(standard_attention(config, layer), at=at, norm=norm),)


def _experts(c: Any) -> MoEConfig:
    layers = tuple(layer for layer, kind in enumerate(c.layer_types) if kind == "moe")
    return MoEConfig(
        c.n_routed_experts, c.num_experts_per_tok, c.moe_intermediate_size, layers, c.norm_topk_prob, True,
        c.routed_scaling_factor, c.n_group, c.topk_group, c.moe_shared_expert_intermediate_size, "relu2",
    )  # fmt: skip


def _fault(c: Any) -> str | None:
    activation = c.mamba_hidden_act
    return None if activation == "silu" else f"The mamba_hidden_act {activation!r} is not supported. Supported: silu."


NEMOTRON_H = Family(
    qkv_bias=False,
    out_bias=False,
    final_norm="model.norm_f",
    activation="relu2",
    rotary=lambda _: False,
    experts=_experts,
    layer=_layer,
    layer_types=(FULL, RECURRENT, "mlp", "moe"),
    unused=lambda _: ("mtp.",),  # the layers that draft further tokens
    unadapted=("out_proj",),
    fault=_fault,
    activation_field="mlp_hidden_act",
    eps_field="layer_norm_epsilon",
)
