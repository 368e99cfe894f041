"""Granite: multipliers throughout. Granite 4 adds Mamba-2 layers and a shared MLP, and may have no RoPE."""

from dataclasses import replace
from typing import Any

from loramux.base_model.config import FULL, RECURRENT, Family, ModelConfig, MoEConfig, Scales
from loramux.base_model.models.llama import standard_attention, standard_mlp
from loramux.base_model.models.mamba import MambaSpec
from loramux.base_model.specs.layers import LayerSpec, MlpSpec, MoESpec


def granite_scales(c: Any) -> Scales:
    return Scales(c.embedding_multiplier, c.attention_multiplier, c.residual_multiplier, 1 / c.logits_scaling)


def _mamba(c: Any, at: str) -> MambaSpec:
    return MambaSpec(
        at=f"{at}.mamba",
        hidden=c.hidden_size,
        norm=f"{at}.input_layernorm",
        heads=c.mamba_n_heads,
        width=c.mamba_d_head,
        groups=c.mamba_n_groups,
        state=c.mamba_d_state,
        taps=c.mamba_d_conv,
        step_limits=tuple(c.time_step_limit),
        eps=c.rms_norm_eps,
        bias=bool(c.mamba_proj_bias),
        convolution_bias=bool(c.mamba_conv_bias),
    )


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    at, c, mlp = f"model.layers.{layer}", config.stated, standard_mlp(config, layer)
    mixer = _mamba(c, at) if c.layer_types[layer] == RECURRENT else standard_attention(config, layer)
    shared = MlpSpec(
        f"{at}.shared_mlp", c.hidden_size, c.shared_intermediate_size, names=("input_linear", "output_linear")
    )
    return mixer, replace(mlp, shared=shared) if isinstance(mlp, MoESpec) else replace(shared, norm=mlp.norm)


def _experts(c: Any) -> MoEConfig:
    layers, shared = tuple(range(c.num_hidden_layers)) if c.num_local_experts else (), c.shared_intermediate_size
    return MoEConfig(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, layers, shared_width=shared)


def _fault(c: Any) -> str | None:
    width = c.shared_intermediate_size
    return None if width > 0 else f"shared_intermediate_size is {width}. Make it positive in config.json."


GRANITE_HYBRID = Family(
    rotary=lambda c: c.position_embedding_type == "rope",
    scales=granite_scales,
    experts=_experts,
    layer=_layer,
    layer_types=(FULL, RECURRENT),
    fault=_fault,
)
