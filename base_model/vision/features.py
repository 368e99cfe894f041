"""Calls each of transformers' towers on one image, as its image processor would lay that out, but with no padding."""

from typing import Any

import torch
from torch import Tensor

from loramux.base_model.specs.vision import VisionSpec
from loramux.base_model.vision.patches import qwen_patches


def image_features(model: Any, values: Tensor, vision: VisionSpec) -> Tensor:
    """[tokens, vision.outputs], from values of [height, width, channels]."""
    side, device = vision.patch, values.device
    rows, columns = len(values) // side, values.shape[1] // side
    match vision.model_type:
        case "mistral3":
            return _mistral_features(model, values, vision)
        case "gemma3":
            arguments = [values.permute(2, 0, 1)[None]]
        case "qwen2_5_vl":
            arguments = [qwen_patches(values, vision), torch.tensor([[1, rows, columns]], device=device)]
        case _:  # Gemma 4, whose positions are a patch's column and then its row
            patches = values.view(rows, side, columns, -1).transpose(1, 2).reshape(1, rows * columns, -1)
            place = torch.arange(rows * columns, device=device)[None]
            arguments = [patches, torch.stack([place % columns, place // columns], 2)]
    features: Tensor = model.get_image_features(*arguments, return_dict=True).pooler_output[0]
    return features


def keeps_every_layer(vision: VisionSpec) -> bool:
    """Whether the projector reads other results of the tower than its last."""
    return vision.model_type == "mistral3" and vision.stated.vision_feature_layer != -1


def _mistral_features(model: Any, values: Tensor, vision: VisionSpec) -> Tensor:
    """Its `get_image_features` fails on an image of one token, and always holds every layer's result."""
    sizes, every, layers = [values.shape[:2]], keeps_every_layer(vision), vision.stated.vision_feature_layer
    found = model.vision_tower(values.permute(2, 0, 1)[None], sizes, output_hidden_states=every, return_dict=True)
    chosen = found.last_hidden_state
    if every:
        chosen = torch.cat([found.hidden_states[n] for n in ([layers] if isinstance(layers, int) else layers)], 2)
    features: Tensor = model.multi_modal_projector(chosen[0], sizes)
    return features
