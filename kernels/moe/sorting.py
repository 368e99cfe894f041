"""Sorts a step's assignments by expert, and cuts them into the tiles that the grouped GEMMs and the adapters walk.

Each expert has a thread block, and room for every token. Tiles are listed in whatever order those blocks arrive,
which changes no result. The tokens of an adapter are consecutive in a step, so its assignments are consecutive here.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora.epilogue import HEADER
from loramux.kernels.pdl import await_inputs, pdl_options

EXPERT, START, LENGTH = map(tl.constexpr, range(3))  # a tile's fields. It starts at that place in `assignments`
TILE_FIELDS = tl.constexpr(4)
ADAPTED_ROWS = 16  # taller tiles are no faster for the adapters, even in steps of long prompts


class ExpertTiles(NamedTuple):
    """Runs of assignments to one expert."""

    assignments: Tensor  # [experts, tokens] int32: each expert's, ascending, and then unwritten
    listed: Tensor  # [the most that there can be, TILE_FIELDS] int32
    counts: Tensor  # [2] int32: how many are listed for the GEMMs, and for the adapters
    rows: int  # the longest


def sort_assignments(
    chosen: Tensor, experts: int, counts: Tensor, rows: int, header: Tensor | None = None
) -> tuple[ExpertTiles, ExpertTiles | None]:
    """The GEMMs' tiles, and with the `header` of a `sgmv.SgmvPlan`, the adapters'. `counts` must be zero.

    An adapter's tile starts with one of its assignments, and is its own only up to the first assignment of another.
    """
    (tokens, top), total = chosen.shape, chosen.numel()
    assignments, most = chosen.new_empty(experts, tokens), min(total, (total + experts * (rows - 1)) // rows)
    plain = ExpertTiles(assignments, chosen.new_empty(most, TILE_FIELDS.value), counts, rows)
    adapted = None
    if header is not None:
        adapted = ExpertTiles(assignments, chosen.new_empty(total, TILE_FIELDS.value), counts, ADAPTED_ROWS)
    sort_kernel[(experts,)](
        chosen, header, assignments, plain.listed, adapted and adapted.listed, counts, tokens,
        TOP=top, BLOCK_TOP=triton.next_power_of_2(top), ROWS=rows, ADAPTED_ROWS=adapted and adapted.rows,
        BLOCK=8 * rows, **pdl_options(chosen.device),
    )  # fmt: skip
    return plain, adapted


@triton.jit
def _list_tiles(
    listed: tl.tensor, counter: tl.tensor, starts: tl.tensor, row: tl.tensor, count: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One for each row that `starts`, up to the next multiple of ROWS."""
    ones = starts.to(tl.int32)
    tile = listed + (tl.atomic_add(counter, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1) * TILE_FIELDS
    tl.store(tile + EXPERT, tl.program_id(0), starts)
    tl.store(tile + START, first + row, starts)
    tl.store(tile + LENGTH, tl.minimum(count - row, ROWS - row % ROWS), starts)


@triton.jit(do_not_specialize=["tokens"])
def sort_kernel(
    chosen: tl.tensor, header: tl.tensor, assignments: tl.tensor, plain: tl.tensor, adapted: tl.tensor,
    counts: tl.tensor, tokens: tl.tensor, TOP: tl.constexpr, BLOCK_TOP: tl.constexpr, ROWS: tl.constexpr,
    ADAPTED_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = tl.program_id(0), tl.arange(0, BLOCK_TOP)[None, :]
    first, count = expert * tokens, 0
    await_inputs(PDL)
    for done in range(0, tokens, BLOCK):
        token = done + tl.arange(0, BLOCK)[:, None]
        sent = tl.load(chosen + token * TOP + place, (token < tokens) & (place < TOP), -1)
        assignment = tl.max(tl.where(sent == expert, token * TOP + place, -1), 1)
        ones = (assignment >= 0).to(tl.int32)
        tl.store(assignments + first + count + tl.cumsum(ones, 0) - 1, assignment, assignment >= 0)
        count += tl.sum(ones)
    tl.debug_barrier()  # the assignments are read back
    for done in range(0, count, BLOCK):
        row = done + tl.arange(0, BLOCK)
        live = row < count
        _list_tiles(plain, counts, live & (row % ROWS == 0), row, count, first, ROWS)
        if header is not None:
            follows = live & (row % ADAPTED_ROWS != 0)
            owner = tl.load(header + HEADER + tl.load(assignments + first + row, live, 0) // TOP, live, -1)
            before = tl.load(header + HEADER + tl.load(assignments + first + row - 1, follows, 0) // TOP, follows, -1)
            _list_tiles(adapted, counts + 1, (owner >= 0) & (owner != before), row, count, first, ADAPTED_ROWS)
