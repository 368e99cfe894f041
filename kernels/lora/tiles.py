"""SGMV's decode and prefill tiles, which `shrink` and `expand` walk. They are planned on the host once a step.

A tile is some consecutive rows, and so many rank slots, in groups of RANK_STEP. Adapters with few rows share a *decode
tile*: their A and B are gathered into one matrix, and each row keeps only what its own adapter's slots give. So one row
costs the tensor cores no tile of its own, and ranks differ at no cost. An adapter with more ranks than slots has a tile
to itself, takes several passes over it, and is listed once for each so that it gets its share of the grid. An adapter
with many rows has *prefill tiles* to itself, which `prefill_tiles.py` computes.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from loramux.kernels.lora.table import ALIGNMENT, RANK_STEP
from loramux.kernels.tuning.lora import LoraTiling

MOST_PREFILL_RANKS = 64  # that a prefill tile takes at a time

# The plan is int32: this header, each row's adapter, whether each row's tile is past EXPANDED, then the tiles.
TILES, STRIDE = 0, 1  # their count; the largest rank of the step
EXPANDED = 2  # how many come before the prefill tiles that take one pass, which `activate_prefill` can finish
HEADER = 4
FIRST_ROW, ROWS, SHARE, PASSES = range(4)  # a tile's fields, followed by these for each group:
ADAPTER, FIRST_RANK, LOW_ROW, HIGH_ROW = range(4)  # rows count from the tile's first
GROUP_FIELDS = 4


class Placed(Protocol):
    """An adapter in the arena."""

    offset: int  # in bytes
    rank: int  # the largest of any of its slices, padded


def tile_fields(slots: int) -> int:
    return GROUP_FIELDS * (1 + slots // RANK_STEP)


def plan_tiles(
    segments: Sequence[tuple[int, int, Placed | None]], tokens: int, tiling: LoraTiling, out: NDArray[np.int32]
) -> int:
    """Write the plan for a step that is padded to so many tokens, and return its length.

    If it is batch-invariant, an adapter's slots start at a multiple of 16. Tensor cores add so many terms at a time, so
    its sums are then grouped alike wherever in a tile it lies.
    """
    tiles: list[tuple[list[int], int]] = []  # each with its first adapter's rank
    tile_rows, slots, most_rows = tiling.tile_rows, tiling.slots, tiling.prefill_rows or tiling.tile_rows
    fields, tile = tile_fields(slots), None
    owners, marks = out[HEADER : HEADER + 2 * tokens].reshape(2, tokens)
    owners[:], marks[:] = -1, 0
    for row, end, placed in segments:
        if placed is None:
            continue
        adapter, rank = placed.offset // ALIGNMENT, placed.rank
        owners[row:end] = adapter
        groups, passes = max(min(rank, slots) // RANK_STEP, 1), max(-(-rank // slots), 1)
        groups += tiling.batch_invariant and groups % 2
        while row < end:
            count = min(end - row, most_rows)
            follows = tile is not None and tile[FIRST_ROW] + tile[ROWS] == row
            if not (
                tile and follows and tile[ROWS] + count <= tile_rows and len(tile) + groups * GROUP_FIELDS <= fields
            ):
                tiles.append((tile := [row, 0, 0, passes], rank))
            for group in range(groups):
                tile += (adapter, group * RANK_STEP, tile[ROWS], tile[ROWS] + count)
            tile[ROWS] += count
            row += count

    expanded: list[int] = []
    late: list[int] = []
    for tile, rank in tiles:
        is_late = tile[ROWS] > tile_rows and rank <= MOST_PREFILL_RANKS
        if is_late:
            marks[tile[FIRST_ROW] : tile[FIRST_ROW] + tile[ROWS]] = 1
        tile += [-1, 0, 0, 0] * ((fields - len(tile)) // GROUP_FIELDS)
        for share in range(tile[PASSES]):
            tile[SHARE] = share
            (late if is_late else expanded).extend(tile)
    listed, start = expanded + late, HEADER + 2 * tokens
    out[TILES], out[EXPANDED] = len(listed) // fields, len(expanded) // fields
    out[STRIDE] = max((placed.rank for *_, placed in segments if placed), default=0)
    out[start : start + len(listed)] = listed
    return start + len(listed)
