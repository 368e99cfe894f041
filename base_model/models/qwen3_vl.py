"""Qwen3-VL: Qwen3, whose first decoder layers each add another level of the vision tower's results (DeepStack)."""

from dataclasses import replace
from typing import Any

from loramux.base_model.config import Family, ModelConfig, MoEConfig
from loramux.base_model.models.llama import standard_layer
from loramux.base_model.models.qwen3_5 import sparse_layers
from loramux.base_model.specs.layers import LayerSpec
from loramux.base_model.specs.vision import DeepstackSpec


def _layer(config: ModelConfig, layer: int) -> tuple[LayerSpec, ...]:
    levels = len(config.vision.deepstack) if config.vision else 0
    return *standard_layer(config, layer), *([DeepstackSpec(layer, levels)] if layer < levels else [])


def _experts(c: Any) -> MoEConfig:
    return MoEConfig(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, sparse_layers(c))


QWEN3_VL = Family(head_norms=True, layer=_layer)
QWEN3_VL_MOE = replace(QWEN3_VL, experts=_experts, transposed_stacks=True)
