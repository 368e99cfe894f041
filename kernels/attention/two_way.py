"""Attention in which an image's tokens also see its later ones, as in Gemma. This has the plan and the torch reference.

A step holds all of such an image that is not cached yet. So causal attention runs as ever, and the image's rows are
then computed again, up to its last key. A window still bounds how far back each of them sees.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView

# (runs, pages, queries, cache, out, view, shape). `runs` is [images, 4]: the first row, the number of rows, the first
# row's position, and where its sequence's pages start.
AttendRuns = Callable[[NDArray[np.int32], Tensor, Tensor, Tensor, Tensor, CacheView, AttentionShape], None]
NO_ROWS = np.zeros((1, 4), np.int32)


class TwoWayAttention:
    """An attention backend that runs a causal one, and then corrects the rows of `AttentionMetadata.two_way`."""

    def __init__(self, causal: Any, shape: AttentionShape, attend_runs: AttendRuns) -> None:
        self._causal, self._shape, self._attend_runs = causal, shape, attend_runs
        self._runs: NDArray[np.int32] | None = None
        self._warm = False

    def __getattr__(self, name: str) -> Any:
        """It can do whatever the causal backend can."""
        return getattr(self._causal, name)

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        self._causal.plan(metadata, fixed)
        self._runs, self._pages = None, metadata.pages
        if metadata.two_way is not None:
            sequence, offset, count = metadata.two_way.T
            rows = (metadata.new_tokens.cumsum() - metadata.new_tokens)[sequence] + offset
            positions = (metadata.lengths - metadata.new_tokens)[sequence] + offset
            self._runs = np.stack([rows, count, positions, metadata.page_starts[sequence]], 1).astype(np.int32)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        self._causal.run(queries, cache, out, view)
        if queries.is_cuda and not self._warm:  # no dummy run at the start has an image, which would compile it
            self._attend_runs(NO_ROWS, self._pages, queries, cache, out, view, self._shape)
            self._warm = True
        if self._runs is not None:
            self._attend_runs(self._runs, self._pages, queries, cache, out, view, self._shape)


def attend_runs(
    runs: NDArray[np.int32], pages: Tensor, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView,
    shape: AttentionShape,
) -> None:  # fmt: skip
    """queries and out are [tokens, heads, head_dim]; cache is [2, pages, page size, kv heads, head_dim]."""
    page_size = cache.shape[2]
    for row, count, position, first_page in runs.tolist():
        window = shape.window or position + count
        seen = torch.arange(max(position - window + 1, 0), position + count, device=pages.device)
        slots = pages[first_page + seen // page_size] * page_size + seen % page_size
        keys, values = (
            half.flatten(0, 1).index_select(0, slots).to(queries.dtype).mul_(scale or 1.0).transpose(0, 1)[None]
            for half, scale in zip(cache, (view.key_scale, view.value_scale), strict=True)
        )
        own, mask = queries[None, row : row + count].transpose(1, 2), seen > seen[-count:, None] - window
        found = functional.scaled_dot_product_attention(own, keys, values, mask, scale=shape.scale, enable_gqa=True)
        out[row : row + count] = found[0].transpose(0, 1)
