"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from loramux.base_model.config import Family, ModelConfig, MoEConfig
from loramux.base_model.models.llama import standard_attention
from loramux.base_model.specs.layers import LayerSpec, MlpSpec, MoESpec


def _fault(c: Any) -> str | None:
    limit = getattr(c, "swiglu_limit", 7)
    return None if limit == 7 else f"swiglu_limit is {limit!r}, and only 7 is supported. Serve a model that has 7."


def _experts(c: Any) -> MoEConfig:
    layers = tuple(range(c.num_hidden_layers))
    return MoEConfig(c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, layers, activation="clamped")


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    assert config.experts
    at = f"model.layers.{layer}"
    each = MlpSpec(f"{at}.mlp.experts", config.hidden, config.intermediate, bias=True, interleaved=True)
    return (
        replace(standard_attention(config, layer), sinks=True),
        MoESpec(f"{at}.mlp.router", f"{at}.{config.family.mlp_norm}", config.experts.number, each, router_bias=True),
    )


GPT_OSS = Family(experts=_experts, layer=_layer, fault=_fault)
