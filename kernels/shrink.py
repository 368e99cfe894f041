"""The segmented shrink, A·x, fused with the norm and the quantizer that make the base product's input."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained, prefetch
from loramux.kernels.items import (
    MAX_PARTS,
    RANK,
    RANK_STEP,
    SLICE_FIELDS,
    SLICES,
    A,
    Item,
    Workspace,
    locate,
    norm_weight,
    open_item,
    read_field,
    share,
)
from loramux.kernels.operands import Input, Norm
from loramux.kernels.rows import fp8_scale
from loramux.kernels.tuning import Launch


def shrink(
    space: Workspace, site: int, slices: int, x: Tensor, norm: Norm | None, out: Input | None, launch: Launch
) -> None:
    """Leave A·norm(x) in the scratch, for each row's adapter at the site, and write norm(x) to `out`.

    x is [tokens, inputs]. A norm, or an `out` in FP8, needs the stats that the expand before this left of x.
    """
    shrink_kernel[(len(space.work),)](
        *space, site, x, *(norm or (None, 0.0)), *(out or (None, None)),
        INPUTS=x.shape[1], BLOCK_RANK=16 * triton.next_power_of_2(slices), STAGES=launch.stages,
        **launch.options(), **chained(x.device),
    )  # fmt: skip


class Source(NamedTuple):
    x: tl.tensor
    a: tl.tensor
    rank: tl.tensor  # of all the slices together
    start: tl.tensor
    end: tl.tensor


@triton.jit(do_not_specialize=["ahead", "site"])
def shrink_kernel(
    work: tl.tensor, arena: tl.tensor, scratch: tl.tensor, stats: tl.tensor, site: tl.tensor,
    x: tl.tensor, weight: tl.tensor, eps: float, values: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, BLOCK_RANK: tl.constexpr, STAGES: tl.constexpr, TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr, LONE_BLOCK: tl.constexpr, ahead: tl.tensor, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    item = open_item(work, arena, scratch)
    if item.rows == 0:
        return
    rank = read_field(item, site, SLICES + RANK)
    rank += read_field(item, site, SLICES + SLICE_FIELDS + RANK)
    rank += read_field(item, site, SLICES + 2 * SLICE_FIELDS + RANK)
    start, end = share(item, INPUTS)
    source = Source(
        x, locate(item, read_field(item, site, A), x.dtype.element_ty), rank // RANK_STEP * RANK_STEP, start, end
    )
    if weight is not None:
        weight = norm_weight(item, site, weight)
    if ahead > 0:
        prefetch(source.a + start, rank, INPUTS, tl.minimum(end - start, ahead), CHAINED)
    await_inputs(CHAINED)
    if item.rows == 1:
        _shrink(item, source, stats, weight, eps, values, scales, INPUTS, 1, LONE_BLOCK, BLOCK_RANK, STAGES)
    else:
        _shrink(item, source, stats, weight, eps, values, scales, INPUTS, TILE_ROWS, BLOCK, BLOCK_RANK, STAGES)


@triton.jit
def _shrink(
    item: Item, source: Source, stats: tl.tensor, weight: tl.tensor, eps: float, values: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_RANK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = item.first_row + tl.arange(0, ROWS)
    live = tl.arange(0, ROWS) < item.rows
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
    _sweep(item, source, 0, weight, factor, values, to_values, INPUTS, ROWS, BLOCK, BLOCK_RANK, STAGES)
    for first in range(BLOCK_RANK, source.rank, BLOCK_RANK):
        _sweep(item, source, first, weight, factor, None, to_values, INPUTS, ROWS, BLOCK, BLOCK_RANK, STAGES)


@triton.jit
def _sweep(
    item: Item, source: Source, first: tl.tensor, weight: tl.tensor, factor: tl.tensor, values: tl.tensor,
    to_values: tl.tensor,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_RANK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over the item's share of the inputs, for BLOCK_RANK rows of A."""
    row, rank = tl.arange(0, ROWS)[:, None], first + tl.arange(0, BLOCK_RANK)
    total = tl.zeros([ROWS, BLOCK_RANK], tl.float32)
    for start in tl.range(source.start, source.end, BLOCK, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = column < source.end
        at, live = (item.first_row + row) * INPUTS + column, (row < item.rows) & inside
        a = tl.load(source.a + rank[:, None] * INPUTS + column, (rank[:, None] < source.rank) & inside, 0.0)
        x = tl.load(source.x + at, live, 0.0).to(tl.float32)
        if weight is not None:
            x = x * factor[:, None] * tl.load(weight + column, inside, 0.0).to(tl.float32)
        if values is not None:
            tl.store(values + at, (x * to_values[:, None]).to(values.dtype.element_ty), live)
        if ROWS == 1:  # tensor cores would spend 15 rows in 16 on nothing
            total += tl.sum(a.to(tl.float32) * x, 1)[None, :]
        else:
            total = tl.dot(x.to(a.dtype), a.T, total, input_precision="ieee")
    out = item.scratch + (item.part * item.rows + row) * item.width + rank[None, :]
    tl.store(out, total, (row < item.rows) & (rank[None, :] < source.rank))
