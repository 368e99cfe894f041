"""What the expand kernels share: gain·(y + scale·B·A·x) + bias, for a block of one slice's columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from loramux.kernels.chaining import prefetch
from loramux.kernels.items import (
    BIAS,
    FIRST,
    GAIN,
    RANK,
    RANK_STEP,
    SCALE,
    SLICE_FIELDS,
    SLICES,
    B,
    Item,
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
    at = SLICES + index * SLICE_FIELDS
    return Slice(
        y + item.first_row * outputs + offset,
        outputs,
        offset,
        width,
        locate(item, read_field(item, site, at + B), y.dtype.element_ty),
        read_field(item, site, at + RANK) // RANK_STEP * RANK_STEP,  # so that the compiler knows that it is aligned
        read_field(item, site, at + FIRST) // RANK_STEP * RANK_STEP,
        read_field(item, site, at + SCALE).to(tl.float32, bitcast=True),
        read_field(item, site, GAIN),
        read_field(item, site, BIAS),
    )


@triton.jit
def prefetch_slice(part: Slice, start: tl.tensor, end: tl.tensor, ahead: tl.tensor, CHAINED: tl.constexpr) -> None:
    if ahead > 0:
        prefetch(part.b + start, part.rank, part.width, tl.minimum(end - start, ahead), CHAINED)


@triton.jit
def gather_shrunk(item: Item, part: Slice, ROWS: tl.constexpr) -> tl.tensor:
    """Add up the shrink's parts. Return the first chunk [ROWS, CHUNK], and leave the others in the scratch."""
    for first in range(CHUNK, part.rank, CHUNK):
        at, live = _sum_place(item, part, first, ROWS)
        tl.store(at, _add_parts(item, part, first, ROWS), live)  # every part of the tile writes the same values
    if part.rank > CHUNK:
        tl.debug_barrier()
    return _add_parts(item, part, 0, ROWS)


@triton.jit
def _sum_place(item: Item, part: Slice, first: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    row, rank = tl.arange(0, ROWS)[:, None], first + tl.arange(0, CHUNK)[None, :]
    at = item.scratch + (item.parts * item.rows + row) * item.width + part.first + rank
    return at, (row < item.rows) & (rank < part.rank)


@triton.jit
def _add_parts(item: Item, part: Slice, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    AT_ONCE: tl.constexpr = 32 if ROWS == 1 else 256 // ROWS
    row, rank = tl.arange(0, ROWS)[None, :, None], first + tl.arange(0, CHUNK)[None, None, :]
    total = tl.zeros([ROWS, CHUNK], tl.float32)
    for start in range(0, item.parts, AT_ONCE):
        which = start + tl.arange(0, AT_ONCE)[:, None, None]
        at = item.scratch + (which * item.rows + row) * item.width + part.first + rank
        total += tl.sum(tl.load(at, (which < item.parts) & (row < item.rows) & (rank < part.rank), 0.0), 0)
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
    delta = _multiply(shrunk, b, ROWS)
    for first in range(CHUNK, part.rank, CHUNK):
        at, live = _sum_place(item, part, first, ROWS)
        delta += _multiply(tl.load(at, live, 0.0), _load_b(part, first, column, inside), ROWS)
    out = y.to(tl.float32) + part.scale * delta
    if part.gain != 0:
        out *= tl.load(locate(item, part.gain, tl.float32) + part.offset + column, inside, 0.0)
    if part.bias != 0:
        out += tl.load(locate(item, part.bias, tl.float32) + part.offset + column, inside, 0.0)
    return out


@triton.jit
def _load_b(part: Slice, first: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    rank = first + tl.arange(0, CHUNK)[:, None]
    return tl.load(part.b + rank * part.width + column, (rank < part.rank) & inside, 0.0)


@triton.jit
def _multiply(shrunk: tl.tensor, b: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        product = tl.sum(shrunk.T * b.to(tl.float32), 0, keep_dims=True)
    else:
        product = tl.dot(shrunk.to(b.dtype), b, input_precision="ieee")
    return product
