"""MoE's grouped GEMM: each tile of assignments times its expert's weight, in any form that a dense layer's can take.

As there, the weight takes the tensor cores' long side, so a tile of few assignments wastes little. Inputs are gathered
and results scattered by the assignments' numbers, and nothing is copied into sorted order.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.elementwise.quantization import quantize
from loramux.kernels.gemm.int8 import quantize_int8
from loramux.kernels.gemm.packing import Packed
from loramux.kernels.gemm.weight_only import _dequantize, _layout
from loramux.kernels.moe.operands import Stack
from loramux.kernels.moe.sorting import EXPERT, LENGTH, START, TILE_FIELDS, ExpertTiles
from loramux.kernels.moe.tuning import GroupedGemmLaunch
from loramux.kernels.operands import Input
from loramux.kernels.pdl import await_inputs, pdl_options

TOGETHER = 8  # tiles whose thread blocks run side by side, so that an expert's long run shares its reads of the weight
REORDERED = 1024  # inputs to a thread block


def grouped_gemm(
    x: Input, chosen: Tensor, stacks: tuple[Stack, ...], y: Tensor, tiles: ExpertTiles, launch: GroupedGemmLaunch
) -> None:
    """Write y [assignments, outputs]. x has a row for each token or assignment, in FP8 only if the stacks are."""
    for stack, columns in zip(stacks, y.split_with_sizes([stack.outputs for stack in stacks], 1), strict=True):
        _stack_gemm(_input_for(stack, x.values, chosen) if x.scales is None else x, stack, columns, tiles, launch)


def _input_for(stack: Stack, x: Tensor, chosen: Tensor) -> Input:
    inputs = x.shape[1]
    if stack.fp8:
        return quantize(x, stack.span)
    if stack.code == "int8":
        return quantize_int8(x)
    if stack.orders is None:
        return Input(x)
    out = x.new_empty(chosen.numel(), inputs)
    reorder_kernel[len(out), triton.cdiv(inputs, REORDERED)](
        x,
        chosen,
        stack.orders,
        out,
        SHARING=len(out) // len(x),
        INPUTS=inputs,
        BLOCK=REORDERED,
        **pdl_options(x.device),
    )
    return Input(out)


def _stack_gemm(x: Input, stack: Stack, y: Tensor, tiles: ExpertTiles, launch: GroupedGemmLaunch) -> None:
    weight, together = stack.weight, min(TOGETHER, len(tiles.listed))
    outputs = min(launch.outputs, stack.span or launch.outputs)
    grid = together, triton.cdiv(stack.outputs, outputs), triton.cdiv(len(tiles.listed), together)
    options: dict[str, Any] = {"WIDTH": stack.outputs, "STRIDE": y.stride(0), "SHARING": len(y) // len(x.values)}
    options |= {"ROWS": tiles.rows, "BLOCK_OUTPUTS": outputs, "num_warps": launch.warps}
    options |= {"num_stages": launch.stages, **pdl_options(y.device)}
    if isinstance(weight, Packed):
        grouped_packed_kernel[grid](
            *tiles[:3],
            x.values,
            weight.words,
            weight.scales,
            weight.factors,
            stack.bias,
            y,
            **_layout(weight),
            **options,
        )
    elif stack.span:
        grouped_blocks_kernel[grid](
            *tiles[:3], *x, weight, stack.scales, stack.bias, y,
            INPUTS=weight.shape[1], SPAN=stack.span, STAGES=launch.stages, **options,
        )  # fmt: skip
    else:
        inputs = weight.shape[1]
        block = min(launch.row_bytes // weight.itemsize, max(triton.next_power_of_2(inputs), 32))
        grouped_kernel[grid](
            *tiles[:3], *x, weight, stack.scales, stack.bias, y, INPUTS=inputs, BLOCK_INPUTS=block, **options
        )


@triton.jit
def _open_tile(
    assignments: tl.tensor, listed: tl.tensor, counts: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This block's expert, or -1 if it is past the last tile; its assignments, [ROWS]; and which of those exist."""
    index, row = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, ROWS)
    tile, used = listed + index * TILE_FIELDS, index < tl.load(counts)
    live = row < tl.load(tile + LENGTH, used, 0)
    return tl.load(tile + EXPERT, used, -1), tl.load(assignments + tl.load(tile + START, used, 0) + row, live, 0), live


@triton.jit
def _scatter(
    total: tl.tensor, y: tl.tensor, assignment: tl.tensor, live: tl.tensor, output: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    at = assignment.to(tl.int64)[None, :] * STRIDE + output[:, None]
    tl.store(y + at, total.to(y.dtype.element_ty), live[None, :] & (output < WIDTH)[:, None])


@triton.jit
def grouped_kernel(
    assignments: tl.tensor, listed: tl.tensor, counts: tl.tensor, x: tl.tensor, x_scales: tl.tensor,
    weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, SHARING: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """SHARING assignments read one row of x, and STRIDE is between the rows of y."""
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    await_inputs(PDL)
    expert, assignment, live = _open_tile(assignments, listed, counts, ROWS)
    if expert < 0:
        return
    output, column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), tl.arange(0, BLOCK_INPUTS)
    row = expert * WIDTH + (output if WIDTH % BLOCK_OUTPUTS == 0 else tl.minimum(output, WIDTH - 1))
    weights = weight + row.to(tl.int64)[:, None] * INPUTS + column[None, :]
    inputs = x + (assignment // SHARING).to(tl.int64)[None, :] * INPUTS + column[:, None]
    total = tl.zeros([BLOCK_OUTPUTS, ROWS], SUM)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inside = (start + column < INPUTS) | (INPUTS % BLOCK_INPUTS == 0)
        left = tl.load(weights + start, inside[None, :], 0.0)
        total = tl.dot(left, tl.load(inputs + start, live[None, :] & inside[:, None], 0.0), total, out_dtype=SUM)
    result = total.to(tl.float32)
    if weight_scales is not None:
        result *= tl.load(weight_scales + row)[:, None] * tl.load(x_scales + assignment // SHARING)[None, :]
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[:, None]
    _scatter(result, y, assignment, live, output, WIDTH, STRIDE)


@triton.jit
def grouped_blocks_kernel(
    assignments: tl.tensor, listed: tl.tensor, counts: tl.tensor, x: tl.tensor, x_scales: tl.tensor,
    weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    INPUTS: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    SHARING: tl.constexpr, ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Block FP8. A thread block's outputs lie in one row of blocks, so a partial sum has one scale for each assignment.

    Where there are enough assignments they take the long side, on which a thread holds two of them and not a quarter.
    """
    BLOCKS: tl.constexpr = INPUTS // SPAN
    MANY_ROWS: tl.constexpr = ROWS >= 64
    await_inputs(PDL)
    expert, assignment, live = _open_tile(assignments, listed, counts, ROWS)
    if expert < 0:
        return
    first, column, source = tl.program_id(1) * BLOCK_OUTPUTS, tl.arange(0, SPAN), assignment // SHARING
    output = first + tl.arange(0, BLOCK_OUTPUTS)
    row = expert * WIDTH + output
    weights = weight + row.to(tl.int64)[:, None] * INPUTS + column[None, :]
    inputs = x + source.to(tl.int64)[:, None] * INPUTS + column[None, :]
    weight_scales += (expert * WIDTH + first) // SPAN * BLOCKS
    total = tl.zeros([ROWS, BLOCK_OUTPUTS] if MANY_ROWS else [BLOCK_OUTPUTS, ROWS], tl.float32)
    for n in tl.range(BLOCKS, num_stages=STAGES):
        scale = tl.load(x_scales + source * BLOCKS + n) * tl.load(weight_scales + n)
        block, rounded = tl.load(weights + n * SPAN), tl.load(inputs + n * SPAN, live[:, None], 0.0)
        if MANY_ROWS:
            total += tl.dot(rounded, block.T) * scale[:, None]
        else:
            total += tl.dot(block, rounded.T) * scale[None, :]
    result = total.T if MANY_ROWS else total
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[:, None]
    _scatter(result, y, assignment, live, output, WIDTH, STRIDE)


@triton.jit
def grouped_packed_kernel(
    assignments: tl.tensor, listed: tl.tensor, counts: tl.tensor, x: tl.tensor,
    words: tl.tensor, scales: tl.tensor, factors: tl.tensor, bias: tl.tensor, y: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, PLANE: tl.constexpr, PLANES: tl.constexpr,
    CODE: tl.constexpr, PTX: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, SHARING: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """OUTPUTS counts the rows of all experts, and WIDTH those of one."""
    CHUNK: tl.constexpr = PLANE * PLANES
    await_inputs(PDL)
    expert, assignment, live = _open_tile(assignments, listed, counts, ROWS)
    if expert < 0:
        return
    output, place = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), tl.arange(0, PLANE)
    row = expert * WIDTH + (output if WIDTH % BLOCK_OUTPUTS == 0 else tl.minimum(output, WIDTH - 1))[:, None]
    factor = 1.0 if factors is None else tl.load(factors + row)
    inputs = x + (assignment // SHARING).to(tl.int64)[None, :] * INPUTS + place[:, None]
    total = tl.zeros([BLOCK_OUTPUTS, ROWS], tl.float32)
    for chunk in range((INPUTS + CHUNK - 1) // CHUNK):
        block = tl.load(words + (chunk * OUTPUTS + row).to(tl.int64) * PLANE + place[None, :])
        for n in tl.static_range(PLANES):
            start = chunk * CHUNK + n * PLANE
            if n * PLANE % SPAN == 0:
                bits = tl.load(scales + start // SPAN * OUTPUTS + row)
            inside = live[None, :]
            if INPUTS % CHUNK != 0:
                inside &= start + place[:, None] < INPUTS
            right = tl.load(inputs + start, inside, 0.0)
            total = tl.dot(_dequantize(block, bits, factor, n, CODE, x.dtype.element_ty, PTX), right, total)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    _scatter(total, y, assignment, live, output, WIDTH, STRIDE)


@triton.jit
def reorder_kernel(
    x: tl.tensor, chosen: tl.tensor, orders: tl.tensor, out: tl.tensor,
    SHARING: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each assignment's inputs, in the order of its expert's columns."""
    assignment, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    source = tl.load(orders + tl.load(chosen + assignment) * INPUTS + column, column < INPUTS, 0)
    tl.store(out + assignment * INPUTS + column, tl.load(x + assignment // SHARING * INPUTS + source), column < INPUTS)
