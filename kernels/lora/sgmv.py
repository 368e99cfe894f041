"""SGMV, the segmented LoRA shrink and expand: delta = scale·B·A·x, with each row's own adapter, rank and scale.

They are light enough to share SMs with the base GEMM, and run beside it. The shrink is split-K, so that even one token
fills the card, and adds the partial sums as integers, whose sum does not depend on their order. A batch-invariant
shrink turns each block of inputs into integers, so that its sum does not depend on the splits either.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora import tiles
from loramux.kernels.lora.epilogue import FIXED_POINT
from loramux.kernels.lora.lookup import (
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
from loramux.kernels.lora.prefill_tiles import PrefillTile, expand_prefill, shrink_prefill
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.tuning.lora import LoraLaunch, LoraTiling

TILES, STRIDE, GROUP_FIELDS = map(tl.constexpr, (tiles.TILES, tiles.STRIDE, tiles.GROUP_FIELDS))
EXPANDED = tl.constexpr(tiles.EXPANDED)
FIRST_ROW, ROWS, SHARE, PASSES = map(tl.constexpr, (tiles.FIRST_ROW, tiles.ROWS, tiles.SHARE, tiles.PASSES))
ADAPTER, FIRST_RANK = map(tl.constexpr, (tiles.ADAPTER, tiles.FIRST_RANK))
LOW_ROW, HIGH_ROW = map(tl.constexpr, (tiles.LOW_ROW, tiles.HIGH_ROW))


class SgmvPlan(NamedTuple):
    """What every shrink and expand of a step reads: its tiles, the adapters, and the buffer between the two."""

    header: Tensor  # as `tiles` lays them out
    tiles: Tensor
    arena: Tensor  # uint8
    shrunk: Tensor  # [tokens, MAX_SLICES, stride] int64: A·x. Whoever reads a row's delta sets this back to zero


def shrink(plan: SgmvPlan, linear: int, slices: int, x: Tensor, tiling: LoraTiling, launch: LoraLaunch) -> None:
    """Add A·x to `plan.shrunk`, for x [tokens, inputs]."""
    options, most_parts = _options(x, tiling, launch), triton.cdiv(x.shape[1], max(launch.least, launch.block))
    shrink_kernel[(launch.grid,)](
        *plan, linear, slices, most_parts, x, x.shape[1], BATCH_INVARIANT=tiling.batch_invariant, **options
    )


def expand(
    plan: SgmvPlan, linear: int, widths: tuple[int, ...], delta: Tensor, tiling: LoraTiling, launch: LoraLaunch,
    counted: int = tiles.TILES,
) -> None:  # fmt: skip
    """Write the rows of delta [tokens, outputs] that are in so many tiles as that field of the header counts."""
    ends = [sum(widths[: n + 1]) for n in range(MAX_SLICES)]
    aligned = 1 if any(width % 16 for width in widths) else 16
    expand_kernel[(launch.grid,)](
        *plan, linear, len(widths), counted, delta, *ends, ALIGNED=aligned, **_options(delta, tiling, launch)
    )


def _options(like: Tensor, tiling: LoraTiling, launch: LoraLaunch) -> dict[str, int | None]:
    sizes = {"TILE_ROWS": tiling.tile_rows, "PREFILL_ROWS": tiling.prefill_rows, "SLOTS": tiling.slots}
    return sizes | {"BLOCK": launch.block} | launch.options() | pdl_options(like.device)


class RankSlots(NamedTuple):
    """A decode tile's rank slots at one slice of a linear layer, in one pass."""

    adapter: tl.tensor
    rank: tl.tensor  # the slot's place in its adapter's pair
    used: tl.tensor
    low_row: tl.tensor
    high_row: tl.tensor


@triton.jit
def _open_slots(
    tile: tl.tensor, arena: tl.tensor, linear: tl.tensor, field: tl.tensor, done: tl.tensor,
    SLOTS: tl.constexpr,
) -> RankSlots:  # fmt: skip
    slot = tl.arange(0, SLOTS)
    group = tile + (1 + slot // RANK_STEP) * GROUP_FIELDS
    adapter = tl.load(group + ADAPTER)
    rank = done * SLOTS + tl.load(group + FIRST_RANK) + slot % RANK_STEP
    used = rank < read_field(arena, adapter, linear, field + RANK)
    return RankSlots(adapter, rank, used, tl.load(group + LOW_ROW), tl.load(group + HIGH_ROW))


@triton.jit
def _rows_of_a(
    adapter: tl.tensor, rank: tl.tensor, arena: tl.tensor, linear: tl.tensor, field: tl.tensor, inputs: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    a = locate(arena, adapter, read_field(arena, adapter, linear, A), dtype)
    return a + (read_field(arena, adapter, linear, field + FIRST) + rank) * inputs


@triton.jit
def _rows_of_b(
    adapter: tl.tensor, rank: tl.tensor, arena: tl.tensor, linear: tl.tensor, field: tl.tensor,
    left: tl.tensor, right: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Shifted, so that they take the linear layer's columns, of which the slice has `left` to `right`."""
    b = locate(arena, adapter, read_field(arena, adapter, linear, field + B), dtype)
    return b + (rank * (right - left) - left) // ALIGNED * ALIGNED


@triton.jit
def _scale(adapter: tl.tensor, arena: tl.tensor, linear: tl.tensor, field: tl.tensor) -> tl.tensor:
    """From a sum in `shrunk` to scale·A·x."""
    return read_field(arena, adapter, linear, field + SCALE).to(tl.float32, bitcast=True) / FIXED_POINT


@triton.jit
def _sums(
    shrunk: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    index: tl.tensor,
    slots: RankSlots,
    TILE_ROWS: tl.constexpr,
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


@triton.jit
def _open_prefill(
    tile: tl.tensor, activations: tl.tensor, width: tl.tensor, shrunk: tl.tensor, stride: tl.tensor, index: tl.tensor,
    ranks: tl.tensor,
) -> PrefillTile:  # fmt: skip
    first_row = tl.load(tile + FIRST_ROW)
    sums = shrunk + (first_row * MAX_SLICES + index) * (stride // RANK_STEP * RANK_STEP)
    return PrefillTile(activations + first_row * width, width, tl.load(tile + ROWS), sums, stride, ranks)


@triton.jit(do_not_specialize=["linear", "slices", "most_parts"])
def shrink_kernel(
    header: tl.tensor, tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, linear: tl.tensor, slices: tl.tensor,
    most_parts: tl.tensor, x: tl.tensor, inputs: tl.tensor, BATCH_INVARIANT: tl.constexpr,
    TILE_ROWS: tl.constexpr, PREFILL_ROWS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    pairs, stride = tl.load(header + TILES) * slices, tl.load(header + STRIDE)
    parts = tl.minimum(tl.maximum(tl.num_programs(0) // tl.maximum(pairs, 1), 1), most_parts)
    for item in tl.range(tl.program_id(0), pairs * parts, tl.num_programs(0), disable_licm=PREFILL_ROWS > 0):
        tile = tiles + item // parts // slices * (1 + SLOTS // RANK_STEP) * GROUP_FIELDS
        index, first_row = item // parts % slices, tl.load(tile + FIRST_ROW)
        start, end = _share(tile, item % parts, parts, inputs, BLOCK)
        field = index * SLICE_FIELDS + SLICES
        if PREFILL_ROWS > 0 and tl.load(tile + ROWS) > TILE_ROWS:
            adapter = tl.load(tile + GROUP_FIELDS + ADAPTER)
            prefill = _open_prefill(
                tile, x, inputs, shrunk, stride, index, read_field(arena, adapter, linear, field + RANK)
            )
            first_of_a = _rows_of_a(adapter, 0, arena, linear, field, inputs, DTYPE)
            await_inputs(PDL)
            shrink_prefill(prefill, first_of_a, start, end, PREFILL_ROWS, BLOCK)
        else:
            row, column = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, BLOCK)
            rows, live = x + (first_row + row) * inputs + column[:, None], row < tl.load(tile + ROWS)
            for done in range(tl.where(start < end, tl.load(tile + PASSES), 0)):
                slots = _open_slots(tile, arena, linear, field, done, SLOTS)
                a = _rows_of_a(slots.adapter, slots.rank, arena, linear, field, inputs, DTYPE)
                await_inputs(PDL)
                total = tl.zeros([SLOTS, TILE_ROWS], tl.int64 if BATCH_INVARIANT else tl.float32)
                for at in range(start, end, BLOCK):
                    inside = at + column < end
                    weights = tl.load(a[:, None] + (at + column)[None, :], slots.used[:, None] & inside[None, :], 0.0)
                    block = tl.load(rows + at, live & inside[:, None], 0.0)
                    if BATCH_INVARIANT:
                        total += (tl.dot(weights, block) * FIXED_POINT).to(tl.int64)
                    else:
                        total = tl.dot(weights, block, total)
                sums, own = _sums(shrunk, stride, first_row, index, slots, TILE_ROWS)
                tl.atomic_add(
                    sums, total if BATCH_INVARIANT else (total * FIXED_POINT).to(tl.int64), own, sem="relaxed"
                )
    await_inputs(PDL)


@triton.jit(do_not_specialize=["linear", "slices", "counted"])
def expand_kernel(
    header: tl.tensor, tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, linear: tl.tensor, slices: tl.tensor,
    counted: tl.tensor, delta: tl.tensor, first_end: tl.tensor, second_end: tl.tensor, third_end: tl.tensor,
    outputs: tl.tensor, ALIGNED: tl.constexpr, TILE_ROWS: tl.constexpr, PREFILL_ROWS: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = delta.dtype.element_ty
    count, stride = tl.load(header + counted), tl.load(header + STRIDE)
    parts = tl.maximum(tl.num_programs(0) // tl.maximum(count, 1), 1)
    for item in tl.range(tl.program_id(0), count * parts, tl.num_programs(0), disable_licm=PREFILL_ROWS > 0):
        tile = tiles + item // parts * (1 + SLOTS // RANK_STEP) * GROUP_FIELDS
        start, end = _share(tile, item % parts, parts, outputs, BLOCK)
        row, first_row, height = tl.arange(0, TILE_ROWS)[None, :], tl.load(tile + FIRST_ROW), tl.load(tile + ROWS)
        rows, live = delta + (first_row + row) * outputs, row < height
        for index in tl.range(slices, disable_licm=PREFILL_ROWS > 0):
            left = tl.where(index < 2, tl.where(index == 0, 0, first_end), tl.where(index == 2, second_end, third_end))
            right = tl.where(index == 0, first_end, tl.where(index == 1, second_end, third_end))
            right = tl.where(index == 3, outputs, right)
            low = tl.maximum(start, left) // ALIGNED * ALIGNED  # tells the compiler of their alignment
            high = tl.minimum(end, right) // ALIGNED * ALIGNED
            field, passes = index * SLICE_FIELDS + SLICES, tl.where(low < high, tl.load(tile + PASSES), 0)
            if PREFILL_ROWS > 0 and (height > TILE_ROWS) & (low < high):
                adapter = tl.load(tile + GROUP_FIELDS + ADAPTER)
                ranks, factor = read_field(arena, adapter, linear, field + RANK), _scale(adapter, arena, linear, field)
                prefill = _open_prefill(tile, delta, outputs, shrunk, stride, index, ranks)
                first_of_b = _rows_of_b(adapter, 0, arena, linear, field, left, right, DTYPE, ALIGNED)
                await_inputs(PDL)
                expand_prefill(
                    prefill, first_of_b, (right - left) // ALIGNED * ALIGNED, factor, low, high, PREFILL_ROWS, BLOCK
                )
            else:
                for done in range(passes):
                    slots = _open_slots(tile, arena, linear, field, done, SLOTS)
                    scale = _scale(slots.adapter, arena, linear, field)
                    b = _rows_of_b(slots.adapter, slots.rank, arena, linear, field, left, right, DTYPE, ALIGNED)
                    await_inputs(PDL)
                    sums, own = _sums(shrunk, stride, first_row, index, slots, TILE_ROWS)
                    low_rank = (tl.load(sums, own, 0).to(tl.float32) * scale[:, None]).to(DTYPE)
                    for at in range(low, high, BLOCK):
                        column = at + tl.arange(0, BLOCK)
                        used = slots.used[:, None] & (column < high)[None, :]
                        total = tl.dot(tl.load(b[:, None] + column[None, :], used, 0.0).T, low_rank).to(DTYPE)
                        out, inside = rows + column[:, None], live & (column < high)[:, None]
                        if done > 0:
                            total += tl.load(out, inside, 0.0)
                        tl.store(out, total, inside)
                    tl.debug_barrier()  # the next pass reads what this one wrote
    await_inputs(PDL)
