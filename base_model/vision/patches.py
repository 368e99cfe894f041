"""An image's pixels, as Qwen's image processor lays them out for its towers."""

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
