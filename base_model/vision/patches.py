"""An image's pixels, as each type's image processor lays them out for its tower."""

from typing import Any

import torch
from torch import Tensor

from loramux.base_model.specs.vision import CHANNELS, VisionSpec


def by_token(grid: Tensor, merge: int) -> Tensor:
    """From [rows, columns, ...] to [patches, ...], with each token's patches together."""
    return torch.unflatten(grid.unflatten(1, (-1, merge)), 0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def qwen_patches(values: Tensor, vision: VisionSpec) -> Tensor:
    """[patches, vision.patch_values]."""
    side = vision.patch
    grid = values.unflatten(1, (-1, side)).unflatten(0, (-1, side)).permute(0, 2, 4, 1, 3)
    patches = by_token(grid, vision.merge).reshape(-1, CHANNELS, 1, side * side)
    return patches.expand(-1, -1, vision.frames, -1).flatten(1)


def tower_arguments(values: Tensor, vision: VisionSpec) -> dict[str, Any]:
    """Those of transformers' `get_image_features`, for one image of [height, width, CHANNELS] with no padding."""
    side, device = vision.patch, values.device
    rows, columns = len(values) // side, values.shape[1] // side
    match vision.model_type:
        case "qwen2_5_vl":
            grid = torch.tensor([[1, rows, columns]], device=device)
            return {"pixel_values": qwen_patches(values, vision), "image_grid_thw": grid}
        case "gemma3":
            return {"pixel_values": values.permute(2, 0, 1)[None]}
        case "mistral3":
            return {"pixel_values": values.permute(2, 0, 1)[None], "image_sizes": torch.tensor([values.shape[:2]])}
        case _:  # Gemma 4, whose positions are a patch's column and then its row
            patches = values.view(rows, side, columns, -1).transpose(1, 2).reshape(1, rows * columns, -1)
            place = torch.arange(rows * columns, device=device)[None]
            return {"pixel_values": patches, "image_position_ids": torch.stack([place % columns, place // columns], 2)}
