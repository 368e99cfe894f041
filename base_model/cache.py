"""How each layer keeps its keys and values."""

import math

import torch

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.config import ModelRejected
from loramux.kernels.attention.metadata import CacheView

GPU_HEAD_WIDTHS = (64, 128, 256, 512)  # FlashInfer's


def cached_width(head_dim: int, device: torch.device) -> int:
    """Heads are padded with zeros to a width that attention has a kernel for."""
    return head_dim if device.type == "cpu" else min(width for width in GPU_HEAD_WIDTHS if width >= head_dim)


def cache_view(checkpoint: Checkpoint, attention: str, fp8: bool) -> CacheView:
    return CacheView(_scale(checkpoint, attention, "k"), _scale(checkpoint, attention, "v")) if fp8 else CacheView()


def _scale(checkpoint: Checkpoint, attention: str, half: str) -> float | None:
    """As compressed-tensors, ModelOpt and older FP8 checkpoints name it."""
    for name in (f"{attention}.{half}_scale", f"{attention}.{half}_proj.{half}_scale", f"{attention}.kv_scale"):
        if name in checkpoint:
            scale = checkpoint.tensor(name).float().max().item()  # of scales for each head, the one that clips none
            if not 0 < scale < math.inf:
                raise ModelRejected(f"{name} in {checkpoint.folder} is {scale}. Serve the model without --kv-dtype.")
            return scale
    return None
