"""The work list of the fused kernels, planned on the host once a step.

A tile is some consecutive rows with one adapter, or with none. Each tile is cut into parts, more of them the more
bytes it moves, and each part is one item and one thread block. A shrink gives each part a share of the inputs; an
expand gives it a share of the outputs.
"""

import numpy as np
from numpy.typing import NDArray

from loramux.kernels.table import ALIGNMENT
from loramux.kernels.tiles import Run

MAX_PARTS = 32
MOST_ITEMS = 8192  # that a tiling may aim at
ROWS_PER_RANK = 0.3  # one row of a stacked A, with its share of B, is about this many tokens' worth of bytes

ADAPTER, FIRST_ROW, ROWS, PART, PARTS = range(5)
SCRATCH = 5  # where the tile's [parts + 1, rows, width] float32 lie: each part's share of A·x, then their sum
WIDTH = 6
ITEM_FIELDS = 8


def plan_work(runs: list[Run], tile_rows: int, items: int, scratch_size: int, out: NDArray[np.int32]) -> int:
    """Write about so many items to `out`, and return the length used.

    The scratch holds at least two float32 for each token and row of the widest A.
    """
    lengths, offsets, _, widths = np.array(runs, dtype=np.int64).T
    counts = -(-lengths // tile_rows)
    run = np.repeat(np.arange(len(runs)), counts)
    rows = np.minimum(lengths[run] - _places(counts) * tile_rows, tile_rows)
    width = widths[run]
    cost = rows + width * ROWS_PER_RANK
    most = min(MAX_PARTS, scratch_size // max(int(rows @ width), 1) - 1)
    parts = np.minimum(1 + (cost * (max(items - len(run), 0) / cost.sum())).astype(np.int64), most)
    scratch = (parts + 1) * rows * width

    tiles = np.zeros((len(run), ITEM_FIELDS), np.int32)
    tiles[:, ADAPTER] = offsets[run] // ALIGNMENT
    tiles[:, FIRST_ROW] = rows.cumsum() - rows
    tiles[:, ROWS] = rows
    tiles[:, PARTS] = parts
    tiles[:, SCRATCH] = scratch.cumsum() - scratch
    tiles[:, WIDTH] = width
    listed = np.repeat(tiles, parts, axis=0)
    listed[:, PART] = _places(parts)
    out[: listed.size] = listed.ravel()
    return listed.size


def _places(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, … within each count: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    places: NDArray[np.int64] = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    return places
