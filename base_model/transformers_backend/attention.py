"""One call of transformers' attention interface, as a layer with a paged KV cache."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.layers.attention import PagedBackendSpec
from loramux.base_model.layers.base import ForwardBatch, Layer, Step
from loramux.base_model.layers.kv_cache import PagedState
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.operands import FP8_MAX


class PagedAttention(Layer):
    """Writes a step's keys and values to the KV cache, and attends. The model has applied any RoPE itself."""

    def __init__(self, number: int, shape: AttentionShape, view: CacheView) -> None:
        self.number, self.shape, self.view = number, shape, view
        self.state: PagedState = PagedState(2, (shape.kv_heads, shape.width), shape.cache_dtype, shape.window)
        self.backend_specs, self.window = (PagedBackendSpec(shape),), shape.window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step) -> Tensor:
        """All are [tokens, heads, width], and the result is as wide as v."""
        batch, shape = step.batch, self.shape
        queries, attended = (batch.buffer(name, shape.heads, shape.width) for name in ("queries", "attended"))
        queries.copy_(self._padded(q))
        self.store(k, v, batch)
        step.attend(self.backend_specs[0], queries, batch.states[self.number], attended, self.view)
        return attended[..., : v.shape[-1]].to(q.dtype, copy=True)  # a model may hold it past its next call

    def store(self, k: Tensor, v: Tensor, batch: ForwardBatch) -> None:
        slots = batch.window_slots if self.window else batch.slots
        for half, new, scale in zip(batch.states[self.number], (k, v), self.view[:2], strict=True):
            new = as_cached(self._padded(new), half.dtype, scale)
            if half.itemsize == 1:  # torch indexes bytes on any device
                half, new = half.view(torch.uint8), new.view(torch.uint8)
            half.flatten(0, 1)[slots] = new

    def _padded(self, x: Tensor) -> Tensor:
        missing = self.shape.width - x.shape[-1]
        return functional.pad(x, (0, missing)) if missing else x


def as_cached(x: Tensor, dtype: torch.dtype, scale: float | None) -> Tensor:
    """Keys or values as a cache of that dtype holds them."""
    return ((x.float() / (scale or 1.0)).clamp(-FP8_MAX, FP8_MAX) if dtype.itemsize == 1 else x).to(dtype)
