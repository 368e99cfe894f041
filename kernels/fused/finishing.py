"""What the expand kernels share: gain·(y + scale·B·A·x) + bias, for a block of one slice's columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from loramux.kernels.fused.items import Item
from loramux.kernels.lookup import (
    BIAS,
    FIRST,
    GAIN,
    RANK,
    RANK_STEP,
    SCALE,
    SLICE_FIELDS,
    SLICES,
    B,
    locate,
    read_field,
)

CHUNK = tl.constexpr(16)  # ranks at a time. The first chunk of A·x stays in registers


class Slice(NamedTuple):
    y: tl.tensor  # pointer to its first column, in the tile's first row
    outputs: tl.tensor  # of the whole site
    offset: tl.tensor  # its first column in the site
    width: tl.tensor
    b: tl.tensor
    rank: tl.tensor
    first: tl.tensor
    scale: tl.tensor
    gain: tl.tensor  # offsets in the adapter
    bias: tl.tensor


class Fetched(NamedTuple):
    y: tl.tensor
    b: tl.tensor


@triton.jit
def open_slice(
    item: Item, site: tl.tensor, index: tl.tensor, y: tl.tensor, outputs: tl.tensor, offset: tl.tensor, width: tl.tensor
) -> Slice:
    arena, adapter, at = item.arena, item.adapter, SLICES + index * SLICE_FIELDS
    return Slice(
        y + item.first_row * outputs + offset,
        outputs,
        offset,
        width,
        locate(arena, adapter, read_field(arena, adapter, site, at + B), y.dtype.element_ty),
        read_field(arena, adapter, site, at + RANK)
        // RANK_STEP
        * RANK_STEP,  # so that the compiler knows that it is aligned
        read_field(arena, adapter, site, at + FIRST) // RANK_STEP * RANK_STEP,
        read_field(arena, adapter, site, at + SCALE).to(tl.float32, bitcast=True),
        read_field(arena, adapter, site, GAIN),
        read_field(arena, adapter, site, BIAS),
    )


@triton.jit
def gather_shrunk(item: Item, part: Slice, ROWS: tl.constexpr) -> tl.tensor:
    """Add up the shrink's parts. Return the first chunk [ROWS, CHUNK], and leave the others in the scratch."""
    for first in range(CHUNK, part.rank, CHUNK):
        at, live = _sum_place(item, part, first, ROWS)
        tl.store(at, _add_parts(item, part, first, ROWS), live)  # every part of the tile writes the same values
    if part.rank > CHUNK:
        tl.debug_barrier()
    return _add_parts(item, part, 0, ROWS).to(part.b.dtype.element_ty)


@triton.jit
def _sum_place(item: Item, part: Slice, first: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    row, rank = tl.arange(0, ROWS)[:, None], first + tl.arange(0, CHUNK)[None, :]
    at = item.scratch + (item.parts * item.rows + row) * item.width + part.first + rank
    return at, (row < item.rows) & (rank < part.rank)


@triton.jit
def _add_parts(item: Item, part: Slice, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    row, rank = tl.arange(0, ROWS)[:, None], first + tl.arange(0, CHUNK)[None, :]
    at, live = item.scratch + row * item.width + part.first + rank, (row < item.rows) & (rank < part.rank)
    total = tl.zeros([ROWS, CHUNK], tl.float32)
    for which in tl.range(item.parts, loop_unroll_factor=4):
        total += tl.load(at + which * item.rows * item.width, live, 0.0)
    return total


@triton.jit
def fetch(item: Item, part: Slice, column: tl.tensor, inside: tl.tensor, ROWS: tl.constexpr) -> Fetched:
    """The block of y and of B's first chunk. Apart from `finish`, so that a kernel can have several on their way."""
    row = tl.arange(0, ROWS)[:, None]
    y = tl.load(part.y + row * part.outputs + column, (row < item.rows) & inside, 0.0)
    return Fetched(y, _load_b(part, 0, column, inside))


@triton.jit
def finish(
    item: Item, part: Slice, shrunk: tl.tensor, fetched: Fetched, column: tl.tensor,
    inside: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, columns] float32, for `column` and `inside` of [1, columns]."""
    y, b = fetched
    delta = tl.dot(shrunk, b)
    for first in range(CHUNK, part.rank, CHUNK):
        at, live = _sum_place(item, part, first, ROWS)
        delta = tl.dot(tl.load(at, live, 0.0).to(b.dtype), _load_b(part, first, column, inside), delta)
    out = y.to(tl.float32) + part.scale * delta
    if part.gain != 0:
        out *= tl.load(locate(item.arena, item.adapter, part.gain, tl.float32) + part.offset + column, inside, 0.0)
    if part.bias != 0:
        out += tl.load(locate(item.arena, item.adapter, part.bias, tl.float32) + part.offset + column, inside, 0.0)
    return out


@triton.jit
def _load_b(part: Slice, first: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    rank = first + tl.arange(0, CHUNK)[:, None]
    return tl.load(part.b + rank * part.width + column, (rank < part.rank) & inside, 0.0)
