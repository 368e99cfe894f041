"""Gate-up's LoRA expand for the prefill tiles, fused with the activation.

Of a layer's four deltas, gate-up's is twice as large as the others together, and with a prompt in the step it no
longer fits the L2 cache beside the GEMM's output. For these rows it is never written.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.activations import activated
from loramux.kernels.lora.lookup import BIAS, GAIN, RANK, RANK_STEP, SLICE_FIELDS, SLICES, locate, read_field
from loramux.kernels.lora.prefill_tiles import MOST_RANKS, PrefillTile, load_low_rank
from loramux.kernels.lora.sgmv import (
    ADAPTER,
    EXPANDED,
    FIRST_ROW,
    GROUP_FIELDS,
    STRIDE,
    TILES,
    SgmvPlan,
    _open_prefill,
    _rows_of_b,
    _scale,
    _share,
)
from loramux.kernels.operands import Activation
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.tuning.lora import LoraTiling


def activate_prefill(
    plan: SgmvPlan, linear: int, y: Tensor, activation: Activation, out: Tensor, tiling: LoraTiling
) -> None:
    """Write activation(gate) * up of the finished y, for the tiles past `tiles.EXPANDED`."""
    launch = tiling.launches["activate"]
    activate_prefill_kernel[(launch.grid,)](
        *plan, linear, y, out, ACTIVATION=activation, WIDTH=out.shape[1],
        PREFILL_ROWS=tiling.prefill_rows,
        SLOTS=tiling.slots, BLOCK=launch.block, STAGES=launch.stages, **launch.options(), **pdl_options(out.device),
    )  # fmt: skip


class Half(NamedTuple):
    """Gate or up. The pointers are to its first column."""

    tile: PrefillTile
    b: tl.tensor
    scale: tl.tensor
    gains: tl.tensor
    has_gains: tl.tensor
    biases: tl.tensor
    has_biases: tl.tensor


@triton.jit
def _open_half(
    tile: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, stride: tl.tensor, linear: tl.tensor, y: tl.tensor,
    INDEX: tl.constexpr, WIDTH: tl.constexpr,
) -> Half:  # fmt: skip
    adapter, field = tl.load(tile + GROUP_FIELDS + ADAPTER), INDEX * SLICE_FIELDS + SLICES
    ranks = read_field(arena, adapter, linear, field + RANK)
    gain, bias = read_field(arena, adapter, linear, GAIN), read_field(arena, adapter, linear, BIAS)
    return Half(
        _open_prefill(tile, y + INDEX * WIDTH, 2 * WIDTH, shrunk, stride, INDEX, ranks),
        _rows_of_b(adapter, 0, arena, linear, field, 0, WIDTH, y.dtype.element_ty, 1),
        _scale(adapter, arena, linear, field),
        locate(arena, adapter, gain, tl.float32) + INDEX * WIDTH,
        gain != 0,
        locate(arena, adapter, bias, tl.float32) + INDEX * WIDTH,
        bias != 0,
    )


@triton.jit
def _finished(
    half: Half, low_rank: tl.tensor, column: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, GENERAL: tl.constexpr
) -> tl.tensor:
    row, rank = tl.arange(0, low_rank.shape[0])[:, None], tl.arange(0, low_rank.shape[1])[:, None]
    y = tl.load(half.tile.activations + row * (2 * WIDTH) + column, (row < half.tile.rows) & inside, 0.0)
    weights = tl.load(half.b + rank * WIDTH + column, (rank < half.tile.ranks) & inside, 0.0)
    total = tl.dot(low_rank, weights) + y.to(tl.float32)
    if GENERAL:
        total *= tl.load(half.gains + column, inside & half.has_gains, 1.0)
        total += tl.load(half.biases + column, inside & half.has_biases, 0.0)
    return total


@triton.jit
def _activate(
    gate: Half, up: Half, out: tl.tensor, start: tl.tensor, end: tl.tensor, RANKS: tl.constexpr, GENERAL: tl.constexpr,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row, rank = tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :]
    of_gate, of_up = load_low_rank(gate.tile, gate.scale, row, rank), load_low_rank(up.tile, up.scale, row, rank)
    for at in tl.range(start, end, BLOCK, num_stages=STAGES):
        column = at + tl.arange(0, BLOCK)[None, :]
        inside = column < end
        x = activated(
            _finished(gate, of_gate, column, inside, WIDTH, GENERAL),
            _finished(up, of_up, column, inside, WIDTH, GENERAL),
            ACTIVATION,
        )
        tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), (row < gate.tile.rows) & inside)


@triton.jit(do_not_specialize=["linear"])
def activate_prefill_kernel(
    header: tl.tensor, tiles: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, linear: tl.tensor,
    y: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PREFILL_ROWS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    first, stride = tl.load(header + EXPANDED), tl.load(header + STRIDE)
    count = tl.load(header + TILES) - first
    parts = tl.maximum(tl.num_programs(0) // tl.maximum(count, 1), 1)
    for item in tl.range(tl.program_id(0), count * parts, tl.num_programs(0), disable_licm=True):
        tile = tiles + (first + item // parts) * (1 + SLOTS // RANK_STEP) * GROUP_FIELDS
        start, end = _share(tile, item % parts, parts, WIDTH, BLOCK)
        gate = _open_half(tile, arena, shrunk, stride, linear, y, 0, WIDTH)
        up = _open_half(tile, arena, shrunk, stride, linear, y, 1, WIDTH)
        rows, ranks = out + tl.load(tile + FIRST_ROW) * WIDTH, tl.maximum(gate.tile.ranks, up.tile.ranks)
        await_inputs(PDL)
        if gate.has_gains | gate.has_biases:
            _activate(gate, up, rows, start, end, MOST_RANKS, True, ACTIVATION, WIDTH, PREFILL_ROWS, BLOCK, STAGES)
        elif ranks <= 16:
            _activate(gate, up, rows, start, end, 16, False, ACTIVATION, WIDTH, PREFILL_ROWS, BLOCK, STAGES)
        else:
            _activate(gate, up, rows, start, end, MOST_RANKS, False, ACTIVATION, WIDTH, PREFILL_ROWS, BLOCK, STAGES)
    await_inputs(PDL)
