"""The vision tower of each multimodal type, from transformers' config of the whole model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from loramux.base_model.config import FULL, SLIDING
from loramux.base_model.specs.vision import Fit, VisionSpec

Sizes = tuple[int, int, int, int, int, int, int]  # the fields of `VisionSpec` from `depth` to `token`


def _qwen(whole: Any, axes: tuple[int, ...]) -> VisionSpec:
    c = whole.vision_config
    sizes = c.depth, c.hidden_size, c.intermediate_size, c.patch_size, c.spatial_merge_size, c.out_hidden_size
    return VisionSpec(whole.model_type, *sizes, whole.image_token_id, c.temporal_patch_size, axes=axes, stated=whole)


def _qwen2_5(whole: Any) -> VisionSpec:
    """Each axis has a run of the rotary pairs."""
    sections = whole.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    return _qwen(whole, tuple(n % 3 for n, pairs in enumerate(sections) for _ in range(pairs)))


def _qwen3_5(whole: Any, sections: tuple[int, ...] = (11, 11, 10)) -> VisionSpec:
    """The rotary pairs take the three axes in turn, while each one's section lasts. Any others turn by time."""
    stated = whole.text_config.rope_parameters.get("mrope_section", sections)
    return _qwen(whole, tuple(n % 3 if n // 3 < stated[n % 3] else 0 for n in range(3 * max(stated))))


def _qwen3(whole: Any) -> VisionSpec:
    return replace(_qwen3_5(whole, (24, 20, 20)), deepstack=tuple(whole.vision_config.deepstack_visual_indexes))


def _sizes(whole: Any, merge: int) -> Sizes:
    c, outputs = whole.vision_config, whole.text_config.hidden_size
    return c.num_hidden_layers, c.hidden_size, c.intermediate_size, c.patch_size, merge, outputs, whole.image_token_id


def _mistral3(whole: Any) -> VisionSpec:
    return VisionSpec(whole.model_type, *_sizes(whole, whole.spatial_merge_size), stated=whole)


def _gemma3(whole: Any) -> VisionSpec:
    c, marks = whole.vision_config, (whole.boi_token_id, whole.eoi_token_id)
    merge = max(c.image_size // c.patch_size // math.isqrt(whole.mm_tokens_per_image), 1)
    return VisionSpec("gemma3", *_sizes(whole, merge), marks=marks, two_way=(FULL, SLIDING), stated=whole)


def _gemma4(whole: Any, sizes: Sizes | None = None) -> VisionSpec:
    sizes, text = sizes or _sizes(whole, whole.vision_config.pooling_kernel_size), whole.text_config
    return VisionSpec(
        whole.model_type, *sizes, marks=(whole.boi_token_id, whole.eoi_token_id), looked_up=text.pad_token_id,
        two_way=(SLIDING,) if text.use_bidirectional_attention == "vision" else (), stated=whole,
    )  # fmt: skip


def _gemma4_unified(whole: Any) -> VisionSpec:
    """A token's pixels go through two GEMMs. In the decoder it sees all of its image, also past a layer's window."""
    c, text = whole.vision_config, whole.text_config
    vision = _gemma4(whole, (1, c.mm_embed_dim, 0, c.model_patch_size, 1, text.hidden_size, whole.image_token_id))
    return replace(vision, two_way=(FULL, SLIDING), most_tokens=text.sliding_window) if vision.two_way else vision


class TowerType(NamedTuple):
    describe: Callable[[Any], VisionSpec]
    fit: Fit  # of its image processor
    native: bool = False  # whether our own code runs it, or else transformers'


TOWER_TYPES = {
    "gemma3": TowerType(_gemma3, "square"),
    "gemma4": TowerType(_gemma4, "budget"),
    "gemma4_unified": TowerType(_gemma4_unified, "budget"),
    "mistral3": TowerType(_mistral3, "edge"),
    "qwen2_5_vl": TowerType(_qwen2_5, "area"),
    "qwen3_vl": TowerType(_qwen3, "area", native=True),
    "qwen3_vl_moe": TowerType(_qwen3, "area", native=True),
    "qwen3_5": TowerType(_qwen3_5, "area", native=True),
    "qwen3_5_moe": TowerType(_qwen3_5, "area", native=True),
}


def describe_vision(model_type: str, whole: Any) -> VisionSpec | None:
    return TOWER_TYPES[model_type].describe(whole) if model_type in TOWER_TYPES and whole.vision_config else None
