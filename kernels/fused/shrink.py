"""A shrink, A·x, fused with the norm and the quantizer that make the base product's input."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.fused.items import MAX_PARTS, Item, Workspace, open_item, share
from loramux.kernels.lookup import (
    FIRST,
    MAX_SLICES,
    RANK,
    RANK_STEP,
    SLICE_FIELDS,
    SLICES,
    A,
    locate,
    norm_weight,
    read_field,
)
from loramux.kernels.operands import Input, Norm
from loramux.kernels.rows import fp8_scale
from loramux.kernels.tuning import Options


def shrink(
    space: Workspace, site: int, slices: int, x: Tensor, norm: Norm | None, out: Input | None, options: Options
) -> None:
    """Leave A·norm(x) in the scratch, for each row's adapter at the site, and write norm(x) to `out`.

    x is [tokens, inputs]. A norm, or an `out` in FP8, needs the stats that the expand before this left of x.
    """
    shrink_kernel[(len(space.work),)](
        *space, site, x, *(norm or (None, 0.0)), *(out or (None, None)),
        INPUTS=x.shape[1], BLOCK_RANK=16 * triton.next_power_of_2(slices), **options, **chained(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["site"])
def shrink_kernel(
    work: tl.tensor, arena: tl.tensor, scratch: tl.tensor, stats: tl.tensor, site: tl.tensor,
    x: tl.tensor, weight: tl.tensor, eps: float, values: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, BLOCK_RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item, last = open_item(work, arena, scratch), SLICES + (MAX_SLICES - 1) * SLICE_FIELDS
    ranks = read_field(arena, item.adapter, site, last + FIRST) + read_field(arena, item.adapter, site, last + RANK)
    ranks = ranks // RANK_STEP * RANK_STEP  # tells the compiler of its alignment
    a = locate(arena, item.adapter, read_field(arena, item.adapter, site, A), x.dtype.element_ty)
    if weight is not None:
        weight = norm_weight(arena, item.adapter, site, weight)
    await_inputs(CHAINED)

    row, live = item.first_row + tl.arange(0, ROWS), tl.arange(0, ROWS) < item.rows
    part = tl.arange(0, MAX_PARTS)[None, :]
    stat, known = stats + row[:, None] * 2 * MAX_PARTS + part, live[:, None] & (part < item.parts)
    factor = tl.full([ROWS], 1.0, tl.float32)
    to_values = factor
    if weight is not None:
        factor = tl.rsqrt(tl.sum(tl.load(stat, known, 0.0), 1) / INPUTS + eps)
    if scales is not None:
        scale = fp8_scale(tl.max(tl.load(stat + MAX_PARTS, known, 0.0), 1) * factor)
        tl.store(scales + row, scale, live & (item.part == 0))
        to_values = 1 / scale
    _sweep(item, x, a, 0, ranks, weight, factor, values, to_values, INPUTS, ROWS, BLOCK, BLOCK_RANK)
    for first in range(BLOCK_RANK, ranks, BLOCK_RANK):
        _sweep(item, x, a, first, ranks, weight, factor, None, to_values, INPUTS, ROWS, BLOCK, BLOCK_RANK)


@triton.jit
def _sweep(
    item: Item, x: tl.tensor, a: tl.tensor, first: tl.tensor, ranks: tl.tensor, weight: tl.tensor, factor: tl.tensor,
    values: tl.tensor, to_values: tl.tensor,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over the item's share of the inputs, for BLOCK_RANK rows of A."""
    row, rank = tl.arange(0, ROWS)[:, None], first + tl.arange(0, BLOCK_RANK)
    total = tl.zeros([ROWS, BLOCK_RANK], tl.float32)
    start, end = share(item, INPUTS)
    for left in range(start, end, BLOCK):
        column = left + tl.arange(0, BLOCK)[None, :]
        inside = column < end
        at, live = (item.first_row + row) * INPUTS + column, (row < item.rows) & inside
        weights = tl.load(a + rank[:, None] * INPUTS + column, (rank[:, None] < ranks) & inside, 0.0)
        block = tl.load(x + at, live, 0.0).to(tl.float32)
        if weight is not None:
            block = block * factor[:, None] * tl.load(weight + column, inside, 0.0).to(tl.float32)
        if values is not None:
            tl.store(values + at, (block * to_values[:, None]).to(values.dtype.element_ty), live)
        total = tl.dot(block.to(weights.dtype), weights.T, total)
    out = item.scratch + (item.part * item.rows + row) * item.width + rank[None, :]
    tl.store(out, total, (row < item.rows) & (rank[None, :] < ranks))
