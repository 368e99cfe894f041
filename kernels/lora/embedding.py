"""The adapters' changes to the embedding, for all of a step's adapters in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora.lookup import locate
from loramux.kernels.lora.row_lists import RANKS, ROWS, Changes, list_tiles, open_tile

COLUMNS = 128  # for a thread block


def adapt_embedding(changes: Changes, arena: Tensor, ids: Tensor, embedded: Tensor) -> None:
    """In place on embedded [tokens, hidden], which has the base's rows: gain·(row + A[id]·B)."""
    tiles, hidden = list_tiles(changes, arena.device), embedded.shape[1]
    embedding_kernel[len(tiles), triton.cdiv(hidden, COLUMNS)](
        tiles, arena, ids, embedded, HIDDEN=hidden, ROWS=ROWS, RANKS=RANKS, BLOCK=COLUMNS, num_stages=1
    )


@triton.jit
def _last_at_most(ascending: tl.tensor, count: tl.tensor, token: tl.tensor) -> tl.tensor:
    """By bisection, the place of the last entry that is at most each token, or else 0."""
    place = tl.zeros_like(token)
    while count > 1:
        middle = place + count // 2
        place = tl.where(tl.load(ascending + middle) <= token, middle, place)
        count -= count // 2
    return place


@triton.jit
def embedding_kernel(
    tiles: tl.tensor, arena: tl.tensor, ids: tl.tensor, embedded: tl.tensor,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = embedded.dtype.element_ty
    change, row = open_tile(tiles, tl.arange(0, ROWS)[:, None], ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live, inside = row >= 0, column < HIDDEN
    token, at = tl.load(ids + row, live, 0), embedded + row * HIDDEN + column
    x = tl.load(at, live & inside, 0.0)
    if change.replaced > 0:
        replaced = locate(arena, change.adapter, change.ids, tl.int64)
        place = _last_at_most(replaced, change.replaced, token)
        own = (tl.load(replaced + place) == token) & inside
        x = tl.where(own, tl.load(locate(arena, change.adapter, change.rows, DTYPE) + place * HIDDEN + column, own), x)
    total = x.to(tl.float32)
    a, b = locate(arena, change.adapter, change.a, DTYPE), locate(arena, change.adapter, change.b, tl.float32)
    for first in range(0, change.rank, RANKS):
        across, down = first + tl.arange(0, RANKS)[None, :], first + tl.arange(0, RANKS)[:, None]
        low_rank = tl.load(a + token * change.rank + across, live & (across < change.rank), 0.0).to(tl.float32)
        weights = tl.load(b + down * HIDDEN + column, (down < change.rank) & inside, 0.0)
        total = tl.dot(low_rank, weights, total, input_precision="ieee")
    if change.gain != 0:
        total *= tl.load(locate(arena, change.adapter, change.gain, tl.float32) + column, inside, 0.0)
    tl.store(at, total.to(DTYPE), live & inside)
