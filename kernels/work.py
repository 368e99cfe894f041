"""The work list that the adapter kernels walk, planned on the host once a step.

A tile is a run of rows with one adapter, or with none. Each tile is cut into parts, more of them the more bytes it
moves, and each part is one item and one thread block. A shrink gives each part a share of the inputs; an expand gives
it a share of the outputs. The grid has a fixed size, so a CUDA graph serves any mix of adapters and ranks.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 256  # of an adapter in the arena
MAX_PARTS = 32
ROWS_PER_RANK = 0.3  # one row of a stacked A, with its share of B, is about this many tokens' worth of bytes

ADAPTER = 0  # its offset in the arena, in units of ALIGNMENT; -1 for none
FIRST_ROW = 1
ROWS = 2  # 0 for an item with nothing to do
PART = 3
PARTS = 4
SCRATCH = 5  # where the tile's [parts + 1, rows, width] float32 lie: each part's share of A·x, then their sum
WIDTH = 6  # the most rows that the adapter's A has at any site
ITEM_FIELDS = 8


class Run(NamedTuple):
    """Consecutive rows with the same adapter."""

    rows: int
    offset: int  # of the adapter in the arena, in bytes; -1 for none
    width: int


def most_tiles(tokens: int, runs: int, tile_rows: int) -> int:
    return min(tokens, tokens // tile_rows + runs)


def plan_work(runs: list[Run], tile_rows: int, items: int, scratch_size: int, out: NDArray[np.int32]) -> None:
    """Fill out [at least `most_tiles`, ITEM_FIELDS], aiming at `items` items.

    The scratch holds at least two float32 for each token and row of the widest A.
    """
    lengths, offsets, widths = np.array(runs, dtype=np.int64).T
    counts = -(-lengths // tile_rows)
    run = np.repeat(np.arange(len(runs)), counts)
    rows = np.minimum(lengths[run] - _places(counts) * tile_rows, tile_rows)
    width = widths[run]
    cost = rows + width * ROWS_PER_RANK
    spare = max(min(items, len(out)) - len(run), 0)
    most = min(MAX_PARTS, scratch_size // max(int(rows @ width), 1) - 1)
    parts = np.minimum(1 + (cost * (spare / cost.sum())).astype(np.int64), most)
    scratch = (parts + 1) * rows * width

    tiles = np.zeros((len(run), ITEM_FIELDS), np.int32)
    tiles[:, ADAPTER] = offsets[run] // ALIGNMENT
    tiles[:, FIRST_ROW] = rows.cumsum() - rows
    tiles[:, ROWS] = rows
    tiles[:, PARTS] = parts
    tiles[:, SCRATCH] = scratch.cumsum() - scratch
    tiles[:, WIDTH] = width
    used = int(parts.sum())
    out[:used] = np.repeat(tiles, parts, axis=0)
    out[:used, PART] = _places(parts)
    out[used:] = 0


def _places(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, … within each count: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    places: NDArray[np.int64] = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    return places
