"""How the fused kernels read their item of the work list."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.fused import work
from loramux.kernels.lookup import RANK_STEP

MAX_PARTS, ITEM_FIELDS = map(tl.constexpr, (work.MAX_PARTS, work.ITEM_FIELDS))
ADAPTER, FIRST_ROW, ROWS = map(tl.constexpr, (work.ADAPTER, work.FIRST_ROW, work.ROWS))
PART, PARTS, SCRATCH, WIDTH = map(tl.constexpr, (work.PART, work.PARTS, work.SCRATCH, work.WIDTH))
SHARE_STEP = tl.constexpr(64)


class Workspace(NamedTuple):
    """The tensors that every fused kernel takes first."""

    work: Tensor  # [items, ITEM_FIELDS] int32
    arena: Tensor  # uint8
    scratch: Tensor  # float32: from a shrink to its expand
    stats: Tensor  # [tokens, 2, MAX_PARTS] float32, from an expand to the next shrink: sums of squares, and peaks


class Item(NamedTuple):
    arena: tl.tensor
    adapter: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    part: tl.tensor
    parts: tl.tensor
    scratch: tl.tensor  # pointer
    width: tl.tensor


@triton.jit
def open_item(work: tl.tensor, arena: tl.tensor, scratch: tl.tensor) -> Item:
    at = work + tl.program_id(0) * ITEM_FIELDS
    return Item(
        arena,
        tl.load(at + ADAPTER),
        tl.load(at + FIRST_ROW),
        tl.load(at + ROWS),
        tl.load(at + PART),
        tl.load(at + PARTS),
        scratch + tl.multiple_of(tl.load(at + SCRATCH), RANK_STEP),
        tl.multiple_of(tl.load(at + WIDTH), RANK_STEP),
    )


@triton.jit
def share(item: Item, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The item's range of so many columns. It can be empty."""
    steps: tl.constexpr = (COLUMNS + SHARE_STEP - 1) // SHARE_STEP
    start, end = item.part * steps // item.parts, (item.part + 1) * steps // item.parts
    return start * SHARE_STEP, tl.minimum(end * SHARE_STEP, COLUMNS)
