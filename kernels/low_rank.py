"""The segmented shrink and expand: delta = scale·B·A·x, with each row's own adapter, rank and scale.

They are light enough to share SMs with the base product, and run beside it. The shrink splits its inputs so that even
one token fills the card, and adds the shares as integers, whose sum does not depend on their order. An ordered
shrink turns each block of inputs into integers, so that its sum does not depend on the splits either.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels import tiles
from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.lookup import (
    FIRST,
    MAX_SLICES,
    RANK,
    RANK_STEP,
    SCALE,
    SLICE_FIELDS,
    SLICES,
    A,
    B,
    locate,
    read_field,
)
from loramux.kernels.tuning import Launch, Tiling

TILES, STRIDE, GROUP_FIELDS = map(tl.constexpr, (tiles.TILES, tiles.STRIDE, tiles.GROUP_FIELDS))
FIRST_ROW, ROWS, SHARE, PASSES = map(tl.constexpr, (tiles.FIRST_ROW, tiles.ROWS, tiles.SHARE, tiles.PASSES))
ADAPTER, FIRST_RANK = map(tl.constexpr, (tiles.ADAPTER, tiles.FIRST_RANK))
LOW_ROW, HIGH_ROW = map(tl.constexpr, (tiles.LOW_ROW, tiles.HIGH_ROW))
FIXED_POINT = tl.constexpr(float(1 << 32))


class Plan(NamedTuple):
    header: Tensor  # as `tiles` lays them out
    tiles: Tensor
    arena: Tensor  # uint8
    shrunk: Tensor  # [tokens, MAX_SLICES, stride] int64: A·x. Whoever reads a row's delta sets this back to zero


def shrink(plan: Plan, site: int, slices: int, x: Tensor, tiling: Tiling, launch: Launch) -> None:
    """Add A·x to `plan.shrunk`, for x [tokens, inputs]."""
    options = _options(x, tiling, launch)
    shrink_kernel[(launch.grid,)](*plan, site, slices, x, x.shape[1], ORDERED=tiling.ordered, **options)


def expand(plan: Plan, site: int, widths: tuple[int, ...], delta: Tensor, tiling: Tiling, launch: Launch) -> None:
    """Write the rows of delta [tokens, outputs] that have an adapter."""
    ends = [sum(widths[: n + 1]) for n in range(MAX_SLICES)]
    aligned = 1 if any(width % 16 for width in widths) else 16
    expand_kernel[(launch.grid,)](
        *plan, site, len(widths), delta, *ends, ALIGNED=aligned, **_options(delta, tiling, launch)
    )


def _options(like: Tensor, tiling: Tiling, launch: Launch) -> dict[str, int]:
    sizes = {"TILE_ROWS": tiling.tile_rows, "SLOTS": tiling.slots, "BLOCK": launch.block}
    return sizes | {"num_warps": launch.warps, "num_stages": launch.stages} | chained(like.device)


class Slots(NamedTuple):
    """A tile's slots at one slice of a site, in one pass."""

    adapter: tl.tensor
    rank: tl.tensor  # the slot's place in its adapter's pair
    used: tl.tensor
    low_row: tl.tensor
    high_row: tl.tensor


@triton.jit
def _open_slots(
    tile: tl.tensor, arena: tl.tensor, site: tl.tensor, field: tl.tensor, done: tl.tensor,
    SLOTS: tl.constexpr,
) -> Slots:  # fmt: skip
    slot = tl.arange(0, SLOTS)
    group = tile + (1 + slot // RANK_STEP) * GROUP_FIELDS
    adapter = tl.load(group + ADAPTER)
    rank = done * SLOTS + tl.load(group + FIRST_RANK) + slot % RANK_STEP
    used = rank < read_field(arena, adapter, site, field + RANK)
    return Slots(adapter, rank, used, tl.load(group + LOW_ROW), tl.load(group + HIGH_ROW))


@triton.jit
def _rows_of_a(
    slots: Slots, arena: tl.tensor, site: tl.tensor, field: tl.tensor, inputs: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    a = locate(arena, slots.adapter, read_field(arena, slots.adapter, site, A), dtype)
    return a + (read_field(arena, slots.adapter, site, field + FIRST) + slots.rank) * inputs


@triton.jit
def _rows_of_b(
    slots: Slots, arena: tl.tensor, site: tl.tensor, field: tl.tensor, left: tl.tensor, right: tl.tensor,
    dtype: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Shifted, so that they take the site's columns, of which the slice has `left` to `right`."""
    b = locate(arena, slots.adapter, read_field(arena, slots.adapter, site, field + B), dtype)
    return b + (slots.rank * (right - left) - left) // ALIGNED * ALIGNED


@triton.jit
def _sums(
    shrunk: tl.tensor, stride: tl.tensor, first_row: tl.tensor, index: tl.tensor, slots: Slots, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[slots, rows]: where each A·x lies, and whether the row is one of that slot's adapter."""
    row = tl.arange(0, TILE_ROWS)[None, :]
    at = shrunk + (((first_row + row) * MAX_SLICES + index) * stride + slots.rank[:, None])
    return at, slots.used[:, None] & (row >= slots.low_row[:, None]) & (row < slots.high_row[:, None])


@triton.jit
def _share(
    tile: tl.tensor, part: tl.tensor, parts: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    part, parts = tl.load(tile + SHARE) * parts + part, tl.load(tile + PASSES) * parts
    blocks = tl.cdiv(columns, BLOCK)
    return part * blocks // parts * BLOCK, tl.minimum((part + 1) * blocks // parts * BLOCK, columns)


@triton.jit(do_not_specialize=["site", "slices"])
def shrink_kernel(
    header: tl.tensor, tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, site: tl.tensor, slices: tl.tensor,
    x: tl.tensor, inputs: tl.tensor, ORDERED: tl.constexpr,
    TILE_ROWS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    pairs, stride = tl.load(header + TILES) * slices, tl.load(header + STRIDE)
    parts = tl.maximum(tl.num_programs(0) // tl.maximum(pairs, 1), 1)
    for item in range(tl.program_id(0), pairs * parts, tl.num_programs(0)):
        tile = tiles + item // parts // slices * (1 + SLOTS // RANK_STEP) * GROUP_FIELDS
        index, first_row = item // parts % slices, tl.load(tile + FIRST_ROW)
        start, end = _share(tile, item % parts, parts, inputs, BLOCK)
        row, column, field = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, BLOCK), index * SLICE_FIELDS + SLICES
        rows, live = x + (first_row + row) * inputs + column[:, None], row < tl.load(tile + ROWS)
        for done in range(tl.where(start < end, tl.load(tile + PASSES), 0)):
            slots = _open_slots(tile, arena, site, field, done, SLOTS)
            a = _rows_of_a(slots, arena, site, field, inputs, x.dtype.element_ty)
            await_inputs(CHAINED)
            total = tl.zeros([SLOTS, TILE_ROWS], tl.int64 if ORDERED else tl.float32)
            for at in range(start, end, BLOCK):
                inside = at + column < end
                weights = tl.load(a[:, None] + (at + column)[None, :], slots.used[:, None] & inside[None, :], 0.0)
                block = tl.load(rows + at, live & inside[:, None], 0.0)
                if ORDERED:
                    total += (tl.dot(weights, block) * FIXED_POINT).to(tl.int64)
                else:
                    total = tl.dot(weights, block, total)
            sums, own = _sums(shrunk, stride, first_row, index, slots, TILE_ROWS)
            tl.atomic_add(sums, total if ORDERED else (total * FIXED_POINT).to(tl.int64), own, sem="relaxed")
    await_inputs(CHAINED)


@triton.jit(do_not_specialize=["site", "slices"])
def expand_kernel(
    header: tl.tensor, tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, site: tl.tensor, slices: tl.tensor,
    delta: tl.tensor, first_end: tl.tensor, second_end: tl.tensor, third_end: tl.tensor, outputs: tl.tensor,
    ALIGNED: tl.constexpr, TILE_ROWS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    count, stride = tl.load(header + TILES), tl.load(header + STRIDE)
    parts = tl.maximum(tl.num_programs(0) // tl.maximum(count, 1), 1)
    for item in range(tl.program_id(0), count * parts, tl.num_programs(0)):
        tile = tiles + item // parts * (1 + SLOTS // RANK_STEP) * GROUP_FIELDS
        start, end = _share(tile, item % parts, parts, outputs, BLOCK)
        row, first_row = tl.arange(0, TILE_ROWS)[None, :], tl.load(tile + FIRST_ROW)
        rows, live = delta + (first_row + row) * outputs, row < tl.load(tile + ROWS)
        for index in range(slices):
            left = tl.where(index < 2, tl.where(index == 0, 0, first_end), tl.where(index == 2, second_end, third_end))
            right = tl.where(index == 0, first_end, tl.where(index == 1, second_end, third_end))
            right = tl.where(index == 3, outputs, right)
            low = tl.maximum(start, left) // ALIGNED * ALIGNED  # tells the compiler of their alignment
            high = tl.minimum(end, right) // ALIGNED * ALIGNED
            field = index * SLICE_FIELDS + SLICES
            for done in range(tl.where(low < high, tl.load(tile + PASSES), 0)):
                slots = _open_slots(tile, arena, site, field, done, SLOTS)
                scale = read_field(arena, slots.adapter, site, field + SCALE).to(tl.float32, bitcast=True) / FIXED_POINT
                b = _rows_of_b(slots, arena, site, field, left, right, delta.dtype.element_ty, ALIGNED)
                await_inputs(CHAINED)
                sums, own = _sums(shrunk, stride, first_row, index, slots, TILE_ROWS)
                low_rank = (tl.load(sums, own, 0).to(tl.float32) * scale[:, None]).to(delta.dtype.element_ty)
                for at in range(low, high, BLOCK):
                    column = at + tl.arange(0, BLOCK)
                    weights = tl.load(b[:, None] + column[None, :], slots.used[:, None] & (column < high)[None, :], 0.0)
                    total = tl.dot(weights.T, low_rank).to(low_rank.dtype)
                    out, inside = rows + column[:, None], live & (column < high)[:, None]
                    if done > 0:
                        total += tl.load(out, inside, 0.0)
                    tl.store(out, total, inside)
                tl.debug_barrier()  # the next pass reads what this one wrote
    await_inputs(CHAINED)
