"""`two_way.attend_runs` in Triton: flash attention for an image's rows, over the paged KV cache."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionShape, CacheView

TILE, WIDE_TILE = 32, 16  # rows and keys, for heads up to 256 wide and above. So they fit every card's shared memory
HIDDEN = tl.constexpr(-1e30)  # a masked score. It is finite, as a tile may hide all of its keys from a row


def attend_runs(
    runs: NDArray[np.int32], pages: Tensor, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView,
    shape: AttentionShape,
) -> None:  # fmt: skip
    """A launch for each image, of which a step has few."""
    scale, value_scale = shape.scale * (view.key_scale or 1.0), view.value_scale or 1.0
    tile = TILE if shape.width <= 256 else WIDE_TILE
    for row, count, position, first_page in runs.tolist():
        two_way_kernel[triton.cdiv(count, tile), shape.heads](
            row, count, position, first_page, shape.window or position + count, pages, queries, *cache, out,
            scale, value_scale, HEADS=shape.heads, KV_HEADS=shape.kv_heads, WIDTH=shape.width, PAGE=cache.shape[2],
            ROWS=tile, KEYS=tile, num_stages=2,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first_row", "count", "position", "first_page", "window"])
def two_way_kernel(
    first_row: tl.tensor, count: tl.tensor, position: tl.tensor, first_page: tl.tensor, window: tl.tensor,
    pages: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, scale: float,
    value_scale: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    first, head, column = tl.program_id(0) * ROWS, tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    place, end = first + tl.arange(0, ROWS)[:, None], position + count
    own = ((first_row + place).to(tl.int64) * HEADS + head) * WIDTH + column
    q = tl.load(queries + own, place < count, 0.0)
    best, total, found = (
        tl.full([ROWS], HIDDEN, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros(q.shape, tl.float32),
    )
    for start in range(tl.maximum(position + first - window + 1, 0), end, KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.load(pages + first_page + key // PAGE, key < end, 0).to(tl.int64) * PAGE + key % PAGE
        cached, live = (slot[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * WIDTH + column, key[:, None] < end
        scores = tl.dot(q, tl.load(keys + cached, live, 0.0).to(q.dtype).T) * scale
        scores = tl.where((key[None, :] < end) & (key[None, :] > position + place - window), scores, HIDDEN)
        raised = tl.maximum(best, tl.max(scores, 1))
        weights, kept = tl.exp(scores - raised[:, None]), tl.exp(best - raised)
        best, total = raised, total * kept + tl.sum(weights, 1)
        found = tl.dot(weights.to(q.dtype), tl.load(values + cached, live, 0.0).to(q.dtype), found * kept[:, None])
    tl.store(out + own, (found * (value_scale / total)[:, None]).to(q.dtype), place < count)
