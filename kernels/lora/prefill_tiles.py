"""SGMV's prefill tiles: the shrink and expand of many rows that have one adapter.

Here the rows take the tensor cores' long side, and the short one is only as wide as the rank. So A and B are read once
for all those rows, and the result comes out in the order in which it is stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from loramux.kernels.lora import tiles
from loramux.kernels.lora.epilogue import FIXED_POINT
from loramux.kernels.lora.lookup import MAX_SLICES, RANK_STEP

MOST_RANKS = tl.constexpr(tiles.MOST_PREFILL_RANKS)


class PrefillTile(NamedTuple):
    """A prefill tile at one slice of a linear layer. The pointers are to its first row."""

    activations: tl.tensor  # x, the delta, or the base GEMM's output
    width: tl.tensor  # of those
    rows: tl.tensor
    sums: tl.tensor
    stride: tl.tensor  # the plan's
    ranks: tl.tensor


@triton.jit
def _sums(tile: PrefillTile, row: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The divisions only tell the compiler of the alignment."""
    at = tile.sums + row * (tile.stride // RANK_STEP * RANK_STEP * MAX_SLICES) + rank
    return at, (row < tile.rows) & (rank < tile.ranks // RANK_STEP * RANK_STEP)


@triton.jit
def _shrink(
    tile: PrefillTile, a: tl.tensor, start: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, ROWS)[:, None]
    for done in tl.range(0, tl.where(start < end, tile.ranks, 0), RANKS, disable_licm=True):
        rank, total = done + tl.arange(0, RANKS)[None, :], tl.zeros([ROWS, RANKS], tl.float32)
        for at in range(start, end, BLOCK):
            across, down = at + tl.arange(0, BLOCK)[None, :], at + tl.arange(0, BLOCK)[:, None]
            block = tl.load(tile.activations + row * tile.width + across, (row < tile.rows) & (across < end), 0.0)
            weights = tl.load(a + rank * tile.width + down, (rank < tile.ranks) & (down < end), 0.0)
            total = tl.dot(block, weights, total)
        sums, own = _sums(tile, row, rank)
        tl.atomic_add(sums, (total * FIXED_POINT).to(tl.int64), own, sem="relaxed")


@triton.jit
def shrink_prefill(
    tile: PrefillTile, a: tl.tensor, start: tl.tensor, end: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Add the part of A·x that the inputs from `start` to `end` give."""
    if tile.ranks <= 16:
        _shrink(tile, a, start, end, ROWS, 16, BLOCK)
    else:
        _shrink(tile, a, start, end, ROWS, 32, BLOCK)


@triton.jit
def load_low_rank(tile: PrefillTile, scale: tl.tensor, row: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """scale·A·x, for `row` of [rows, 1] and `rank` of [1, ranks]."""
    sums, own = _sums(tile, row, rank)
    return (tl.load(sums, own, 0).to(tl.float32) * scale).to(tile.activations.dtype.element_ty)


@triton.jit
def _expand(
    tile: PrefillTile, b: tl.tensor, b_width: tl.tensor, scale: tl.tensor, low: tl.tensor, high: tl.tensor,
    ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = b.dtype.element_ty
    row = tl.arange(0, ROWS)[:, None]
    for done in tl.range(0, tl.maximum(tile.ranks, 1), RANKS, disable_licm=True):  # a slice with no pair gets zeros
        rank = done + tl.arange(0, RANKS)
        low_rank = load_low_rank(tile, scale, row, rank[None, :])
        for at in range(low, high, BLOCK):
            column = at + tl.arange(0, BLOCK)[None, :]
            weights = tl.load(b + rank[:, None] * b_width + column, (rank < tile.ranks)[:, None] & (column < high), 0.0)
            total = tl.dot(low_rank, weights).to(DTYPE)
            out, inside = tile.activations + row * tile.width + column, (row < tile.rows) & (column < high)
            if RANKS == MOST_RANKS and done > 0:
                total += tl.load(out, inside, 0.0)
            tl.store(out, total, inside)
        tl.debug_barrier()  # the next pass reads what this one wrote


@triton.jit
def expand_prefill(
    tile: PrefillTile, b: tl.tensor, b_width: tl.tensor, scale: tl.tensor, low: tl.tensor, high: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the delta's columns from `low` to `high`. `b` is shifted, so that it takes those too."""
    if tile.ranks <= 16:
        _expand(tile, b, b_width, scale, low, high, ROWS, 16, BLOCK)
    elif tile.ranks <= 32:
        _expand(tile, b, b_width, scale, low, high, ROWS, 32, BLOCK)
    else:
        _expand(tile, b, b_width, scale, low, high, ROWS, MOST_RANKS, BLOCK)
