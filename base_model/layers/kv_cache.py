"""What a layer keeps between steps: its part of the paged KV cache, or a recurrent state. The engine allocates it."""

import math
from typing import NamedTuple

import torch

from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.kernels.attention.metadata import CacheView

GPU_HEAD_WIDTHS = (64, 128, 256, 512)  # FlashInfer's


class PagedState(NamedTuple):
    """A layer's KV cache, held as [halves, pages, page size, *token]."""

    halves: int
    token: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None  # how many of the last tokens are read

    def shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return self.halves, pages, page_size, *self.token

    def page_bytes(self, page_size: int) -> int:
        return math.prod(self.shape(1, page_size)) * self.dtype.itemsize


class RecurrentState(NamedTuple):
    """A layer's state for each sequence, in tensors of [slots, *shape]. `StateSlots` names a step's slots."""

    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape and type of each
    per_draft: tuple[int, torch.dtype] | None = None  # the width and type of what it keeps of a draft token, if it can

    @property
    def slot_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors)

    def with_drafts(self, most: int) -> "RecurrentState":
        """With one more tensor, where so many draft tokens wait until they have proved right."""
        assert self.per_draft
        return self._replace(tensors=(*self.tensors, ((most, self.per_draft[0]), self.per_draft[1])))


LayerState = PagedState | RecurrentState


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
