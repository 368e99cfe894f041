"""LoRA on MoE experts: delta = scale·B·A·x for each assignment, with its token's adapter and its expert's pair.

One kernel shrinks and expands, so A·x never leaves the chip. Where there are fewer tiles than thread blocks, as in
decoding, several blocks share a tile's outputs, and each repeats the shrink.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora import table
from loramux.kernels.lora.epilogue import HEADER
from loramux.kernels.lora.lookup import FIRST, RANK, SCALE, SLICE_FIELDS, SLICES, A, B, locate, read_field
from loramux.kernels.moe.sorting import EXPERT, LENGTH, START, TILE_FIELDS, ExpertTiles
from loramux.kernels.moe.tuning import ExpertLoraLaunch

MOST_PARTS = 4
FEW_RANKS = tl.constexpr(16)  # at a time. An adapter with more takes twice as many, in blocks of half the width
EXPERT_ROWS, COMMON = tl.constexpr(table.EXPERT_ROWS), tl.constexpr(table.COMMON)


def expert_lora(
    header: Tensor,
    arena: Tensor,
    linear: int,
    slices: int,
    top: int,
    x: Tensor,
    tiles: ExpertTiles,
    delta: Tensor,
    launch: ExpertLoraLaunch,
) -> None:
    """Write delta [assignments, outputs], where the assignment's adapter has a pair for the slice.

    Slices are equally wide. x has a row for each token, or for each assignment.
    """
    expert_lora_kernel[(min(launch.grid, len(tiles.listed) * slices * MOST_PARTS),)](
        header, arena, linear, *tiles[:3], x, delta,
        TOP=top, SHARING=len(delta) // len(x), INPUTS=x.shape[1], WIDTH=delta.shape[1] // slices, COUNT=slices,
        ROWS=tiles.rows, BLOCK=launch.block, MOST_PARTS=MOST_PARTS, num_warps=launch.warps, num_stages=launch.stages,
    )  # fmt: skip


@triton.jit
def has_pair(
    header: tl.tensor, arena: tl.tensor, token: tl.tensor, linear: tl.tensor, index: tl.constexpr
) -> tl.tensor:
    """Whether `expert_lora` writes that slice of the token's assignments."""
    return read_field(arena, tl.load(header + HEADER + token), linear, index * SLICE_FIELDS + SLICES + RANK) > 0


class PairPointers(NamedTuple):
    a: tl.tensor
    b: tl.tensor
    ranks: tl.tensor
    scale: tl.tensor


@triton.jit
def _apply(
    pair: PairPointers, inputs: tl.tensor, outputs: tl.tensor, live: tl.tensor, low: tl.tensor, high: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write the blocks of outputs from `low` to `high`. The pointers are [rows, 1], to where each row starts."""
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    column = tl.arange(0, BLOCK)
    for done in range(0, pair.ranks, RANKS):
        rank = done + tl.arange(0, RANKS)
        used, total = rank < pair.ranks, tl.zeros([inputs.shape[0], RANKS], tl.float32)
        for step in range((INPUTS + BLOCK - 1) // BLOCK):
            across, down = (step * BLOCK + column)[None, :], (step * BLOCK + column)[:, None]
            factor = tl.load(pair.a + rank[None, :] * INPUTS + down, used[None, :] & (down < INPUTS), 0.0)
            total = tl.dot(tl.load(inputs + across, live & (across < INPUTS), 0.0), factor, total)
        low_rank = (total * pair.scale).to(DTYPE)
        for block in range(low, high):
            output = (block * BLOCK + column)[None, :]
            weights = tl.load(pair.b + rank[:, None] * WIDTH + output, used[:, None] & (output < WIDTH), 0.0)
            change, inside = tl.dot(low_rank, weights).to(DTYPE), live & (output < WIDTH)
            if RANKS > FEW_RANKS and done > 0:
                change += tl.load(outputs + output, inside, 0.0)
            tl.store(outputs + output, change, inside)
        tl.debug_barrier()  # the next pass reads what this one wrote


@triton.jit(do_not_specialize=["linear"])
def expert_lora_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, assignments: tl.tensor, listed: tl.tensor,
    counts: tl.tensor, x: tl.tensor, delta: tl.tensor,
    TOP: tl.constexpr, SHARING: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, MOST_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    DTYPE: tl.constexpr = x.dtype.element_ty
    items, row = tl.load(counts + 1) * COUNT, tl.arange(0, ROWS)
    parts = tl.minimum(tl.maximum(tl.num_programs(0) // tl.maximum(items, 1), 1), min(MOST_PARTS, BLOCKS))
    for item in range(tl.program_id(0), items * parts, tl.num_programs(0)):
        tile, index, part = listed + item // parts // COUNT * TILE_FIELDS, item // parts % COUNT, item % parts
        expert, start, length = tl.load(tile + EXPERT).to(tl.int64), tl.load(tile + START), tl.load(tile + LENGTH)
        assignment = tl.load(assignments + start + row, row < length, 0)
        adapter = tl.load(header + HEADER + tl.load(assignments + start) // TOP)
        owner = tl.load(header + HEADER + assignment // TOP, row < length, -1)
        live = (row < tl.min(tl.where(owner == adapter, ROWS, row)))[:, None]
        field = index * SLICE_FIELDS + SLICES
        ranks = read_field(arena, adapter, linear, field + RANK)
        scale = read_field(arena, adapter, linear, field + SCALE).to(tl.float32, bitcast=True)
        common = read_field(arena, adapter, linear, COMMON)
        of_a, of_b = tl.where((common & 1) != 0, 0, expert), tl.where((common & (2 << index)) != 0, 0, expert)
        first = of_a * read_field(arena, adapter, linear, EXPERT_ROWS)
        first += read_field(arena, adapter, linear, field + FIRST)
        a = locate(arena, adapter, read_field(arena, adapter, linear, A), DTYPE) + first * INPUTS
        b = locate(arena, adapter, read_field(arena, adapter, linear, field + B), DTYPE) + of_b * ranks * WIDTH
        inputs = x + (assignment // SHARING).to(tl.int64)[:, None] * INPUTS
        outputs = delta + (assignment.to(tl.int64)[:, None] * COUNT + index) * WIDTH
        pair, low, high = PairPointers(a, b, ranks, scale), part * BLOCKS // parts, (part + 1) * BLOCKS // parts
        if ranks <= FEW_RANKS:
            _apply(pair, inputs, outputs, live, low, high, INPUTS, WIDTH, FEW_RANKS, BLOCK)
        else:
            _apply(pair, inputs, outputs, live, 2 * low, 2 * high, INPUTS, WIDTH, 2 * FEW_RANKS, BLOCK // 2)
