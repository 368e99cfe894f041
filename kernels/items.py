"""How the adapter kernels read their item of the work list, and the table of its adapter."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels import table, work

# Triton reads only globals that are constexpr.
ALIGNMENT, MAX_PARTS, ITEM_FIELDS = map(tl.constexpr, (work.ALIGNMENT, work.MAX_PARTS, work.ITEM_FIELDS))
ADAPTER, FIRST_ROW, ROWS = map(tl.constexpr, (work.ADAPTER, work.FIRST_ROW, work.ROWS))
PART, PARTS, SCRATCH, WIDTH = map(tl.constexpr, (work.PART, work.PARTS, work.SCRATCH, work.WIDTH))
UNIT, FIELDS, RANK_STEP = map(tl.constexpr, (table.UNIT, table.FIELDS, table.RANK_STEP))
A, NORM, GAIN, BIAS = map(tl.constexpr, (table.A, table.NORM, table.GAIN, table.BIAS))
SLICES, SLICE_FIELDS = map(tl.constexpr, (table.SLICES, table.SLICE_FIELDS))
B, RANK, FIRST, SCALE = map(tl.constexpr, (table.B, table.RANK, table.FIRST, table.SCALE))
SHARE_STEP = tl.constexpr(64)


class Workspace(NamedTuple):
    """The tensors that every adapter kernel takes first."""

    work: Tensor  # [items, ITEM_FIELDS] int32
    arena: Tensor  # uint8
    scratch: Tensor  # float32: from a shrink to its expand
    stats: Tensor  # [tokens, 2, MAX_PARTS] float32, from an expand to the next shrink: sums of squares, and peaks


class Item(NamedTuple):
    adapter: tl.tensor  # pointer to its bytes
    adapted: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    part: tl.tensor
    parts: tl.tensor
    scratch: tl.tensor  # pointer
    width: tl.tensor


@triton.jit
def open_item(work: tl.tensor, arena: tl.tensor, scratch: tl.tensor) -> Item:
    at = work + tl.program_id(0) * ITEM_FIELDS
    adapter = tl.load(at + ADAPTER)
    return Item(
        arena + adapter.to(tl.int64) * ALIGNMENT,
        adapter >= 0,
        tl.load(at + FIRST_ROW),
        tl.load(at + ROWS),
        tl.load(at + PART),
        tl.load(at + PARTS),
        scratch + tl.multiple_of(tl.load(at + SCRATCH), RANK_STEP),
        tl.multiple_of(tl.load(at + WIDTH), RANK_STEP),
    )


@triton.jit
def read_field(item: Item, site: tl.tensor, field: tl.tensor) -> tl.tensor:
    """0 where the rows have no adapter, or the site is -1."""
    return tl.load(item.adapter.to(tl.pointer_type(tl.int32)) + site * FIELDS + field, item.adapted & (site >= 0), 0)


@triton.jit
def locate(item: Item, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (item.adapter + offset.to(tl.int64) * UNIT).to(tl.pointer_type(dtype))


@triton.jit
def norm_weight(item: Item, site: tl.tensor, base: tl.tensor) -> tl.tensor:
    """The weight of the norm before the site: the adapter's own, or the base's."""
    offset = read_field(item, site, NORM)
    return tl.where(offset != 0, locate(item, offset, base.dtype.element_ty), base)


@triton.jit
def share(item: Item, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The item's range of so many columns. It can be empty."""
    steps: tl.constexpr = (COLUMNS + SHARE_STEP - 1) // SHARE_STEP
    start, end = item.part * steps // item.parts, (item.part + 1) * steps // item.parts
    return start * SHARE_STEP, tl.minimum(end * SHARE_STEP, COLUMNS)
