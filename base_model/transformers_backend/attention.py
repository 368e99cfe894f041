"""One call of transformers' attention interface, as a layer with a paged KV cache."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.layers.attention import PagedBackendSpec
from loramux.base_model.layers.base import ForwardBatch, Layer, Step
from loramux.base_model.layers.kv_cache import PagedState
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.operands import FP8_MAX, HeadLayout, QkvTarget


class Angles(NamedTuple):
    """Those by which a step's queries and keys have yet to rotate."""

    cos_sin: Tensor  # as in `QkvTarget`
    rows: Tensor  # each token's, in that

    @classmethod
    def none(cls, batch: ForwardBatch) -> "Angles":
        """With no columns, so that nothing rotates."""
        rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
        return cls(rows.new_empty(len(rows), 0, dtype=torch.float32), rows)


class PagedAttention(Layer):
    """Writes a step's keys and values to the KV cache, and attends."""

    def __init__(self, number: int, shape: AttentionShape, view: CacheView, copies: bool) -> None:
        """It `copies` its result out of the buffer that all layers share, for a model that holds several at once."""
        self.number, self.shape, self.view, self._copies = number, shape, view, copies
        self.state: PagedState = PagedState(2, (shape.kv_heads, shape.width), shape.cache_dtype, shape.window)
        self.backend_specs, self.window = (PagedBackendSpec(shape),), shape.window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step, angles: Angles) -> Tensor:
        """All are [tokens, heads, width], and the result is as wide as v."""
        batch, shape = step.batch, self.shape
        queries, attended = self.store(q, k, v, step, angles), batch.buffer("attended", shape.heads, shape.width)
        step.attend(self.backend_specs[0], queries, batch.states[self.number], attended, self.view)
        return attended[..., : v.shape[-1]].to(q.dtype, copy=self._copies)

    def store(self, q: Tensor, k: Tensor, v: Tensor, step: Step, angles: Angles) -> Tensor:
        """Returns the buffer that the queries went to."""
        batch, shape, heads = step.batch, self.shape, [q, k, v]
        if (width := q.shape[2]) != v.shape[2] or width % 2:
            heads, width = [functional.pad(x, (0, shape.width - x.shape[2])) for x in heads], shape.width
        queries, slots = (
            batch.buffer("queries", shape.heads, shape.width),
            batch.window_slots if self.window else batch.slots,
        )
        layout = HeadLayout(width, False, self.view.key_scale or 1.0, self.view.value_scale or 1.0)
        target = QkvTarget(*angles, slots, queries, batch.states[self.number])
        step.ops.kernels.rope(_side_by_side(heads), None, layout, target)
        return queries


def _side_by_side(heads: list[Tensor]) -> Tensor:
    """[tokens, all columns], with no copy if they are still the parts of one GEMM's output."""
    first, (*starts, columns) = heads[0], accumulate((x.shape[1] * x.shape[2] for x in heads), initial=0)
    if all(
        x.untyped_storage() is first.untyped_storage()
        and (x.storage_offset() - first.storage_offset(), *x.stride()) == (start, columns, x.shape[2], 1)
        for x, start in zip(heads, starts, strict=True)
    ):
        return first.as_strided((len(first), columns), (columns, 1))
    return torch.cat(heads, 1).flatten(1).contiguous()


def as_cached(x: Tensor, dtype: torch.dtype, scale: float | None) -> Tensor:
    """Keys or values as a cache of that dtype holds them."""
    return ((x.float() / (scale or 1.0)).clamp(-FP8_MAX, FP8_MAX) if dtype.itemsize == 1 else x).to(dtype)
