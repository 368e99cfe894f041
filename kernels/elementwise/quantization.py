"""Per-token FP8 quantization, alone or as the last step of another per-token kernel.

Given `unquantized`, such a kernel also writes its result there in 16 bits, for the LoRA shrink.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels import operands
from loramux.kernels.operands import Input
from loramux.kernels.pdl import await_inputs, pdl_options

FP8_MAX = tl.constexpr(operands.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(operands.SMALLEST_PEAK)


def new_input(like: Tensor, width: int, fp8: bool, span: int = 0) -> Input:
    if not fp8:
        return Input(like.new_empty(len(like), width))
    values = like.new_empty(len(like), width, dtype=torch.float8_e4m3fn)
    return Input(values, like.new_empty((len(like), width // span) if span else len(like), dtype=torch.float32))


def row_options(x: Tensor, width: int) -> dict[str, int]:
    """The launch options of a kernel whose thread blocks take a whole row each."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32), **pdl_options(x.device)}


def quantize(x: Tensor, span: int = 0) -> Input:
    """With a `span`, a power of two that divides the width, each run of so many values has a scale of its own."""
    out = new_input(x, x.shape[1], fp8=True, span=span)
    quantize_kernel[(len(x),)](x, out.values, out.scales, SPAN=span, **row_options(x, x.shape[1]))
    return out


@triton.jit
def fp8_scale(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, SMALLEST_PEAK) * (1 / FP8_MAX)


@triton.jit
def store_input(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, unquantized: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, SPAN: tl.constexpr = 0,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    if unquantized is not None:
        tl.store(unquantized + row * WIDTH + column, x.to(unquantized.dtype.element_ty), column < WIDTH)
    if SPAN:
        runs, run = x.reshape(BLOCK // SPAN, SPAN), tl.arange(0, BLOCK // SPAN)
        scale = fp8_scale(tl.max(tl.abs(runs), 1))
        tl.store(scales + row * (WIDTH // SPAN) + run, scale, run < WIDTH // SPAN)
        x = (runs * (1 / scale)[:, None]).reshape(BLOCK)
    elif scales is not None:
        scale = fp8_scale(tl.max(tl.abs(x)))
        tl.store(scales + row, scale)
        x *= 1 / scale
    tl.store(values + row * WIDTH + column, x.to(values.dtype.element_ty), column < WIDTH)


@triton.jit
def quantize_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor,
    SPAN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    await_inputs(PDL)
    row = tl.load(x + tl.program_id(0) * WIDTH + column, column < WIDTH, 0.0)
    store_input(row.to(tl.float32), values, scales, None, WIDTH, BLOCK, SPAN)
