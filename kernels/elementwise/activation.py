"""Gated activations: the MLP's SwiGLU or GeGLU, fused with the LoRA epilogue, and the gates on attention's output."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.activations import activated
from loramux.kernels.elementwise.quantization import new_input, row_options, store_input
from loramux.kernels.lora.epilogue import NO_LORA, Epilogue, clear_shrunk, load_finished, open_row
from loramux.kernels.operands import Activation, Input, Product, activation_inputs, values_of, with_scales
from loramux.kernels.pdl import await_inputs, pdl_options

GATE_COLUMNS = 1024  # for a thread block


def activate(y: Product, activation: Activation, fp8: bool) -> Input:
    width = values_of(y).shape[1] // activation_inputs(activation)
    return activate_into(y, activation, new_input(values_of(y), width, fp8))


def activate_into(
    y: Product, activation: Activation, out: Input, epilogue: Epilogue = NO_LORA, unquantized: Tensor | None = None,
    done: Tensor | None = None,
) -> Input:  # fmt: skip
    """A row that `done` has a one for has its 16-bit result already, and is only rounded to FP8."""
    rows, width = out.values.shape
    activate_kernel[(rows,)](
        *epilogue, *with_scales(y), *out, unquantized, done, ACTIVATION=activation, **row_options(out.values, width)
    )
    return out


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    tokens, heads, width = x.shape
    out, strides = x.new_empty(tokens, heads * width), gates.expand_as(x).stride()
    gate_kernel[tokens, triton.cdiv(heads * width, GATE_COLUMNS)](
        x, gates, out, *x.stride()[:2], *strides, HEADS=heads, WIDTH=width, SILU=silu, BLOCK=GATE_COLUMNS,
        **pdl_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["linear", "next_linear"])
def activate_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, linear: tl.tensor, next_linear: tl.tensor,
    y: tl.tensor, token_scales: tl.tensor, output_scales: tl.tensor,
    values: tl.tensor, scales: tl.tensor, unquantized: tl.tensor, done: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    APART: tl.constexpr = 0 if ACTIVATION == "relu2" else WIDTH
    column = tl.arange(0, BLOCK)
    lora, is_done = open_row(header), 0 if done is None else tl.load(done + tl.program_id(0))
    await_inputs(PDL)
    if done is not None and is_done != 0:
        clear_shrunk(shrunk, lora)
        if unquantized is not None:
            x = tl.load(unquantized + tl.program_id(0) * WIDTH + column, column < WIDTH, 0.0)
            store_input(x.to(tl.float32), values, scales, None, WIDTH, BLOCK)
    else:
        gate, up = load_finished(
            y, delta, column, APART, column < WIDTH, lora, arena, linear, WIDTH + APART, token_scales, output_scales
        )
        clear_shrunk(shrunk, lora)
        store_input(activated(gate, up, ACTIVATION), values, scales, unquantized, WIDTH, BLOCK)


@triton.jit
def gate_kernel(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, X_ROW: tl.constexpr, X_HEAD: tl.constexpr,
    GATE_ROW: tl.constexpr, GATE_HEAD: tl.constexpr, GATE_PLACE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, place, inside = column // WIDTH, column % WIDTH, column < HEADS * WIDTH
    await_inputs(PDL)
    opening = tl.load(gates + row * GATE_ROW + (head * GATE_HEAD + place * GATE_PLACE), inside, 0.0).to(tl.float32)
    values = tl.load(x + row * X_ROW + (head * X_HEAD + place), inside, 0.0).to(tl.float32) * tl.sigmoid(opening)
    if SILU:
        values *= opening
    tl.store(out + row * (HEADS * WIDTH) + column, values.to(out.dtype.element_ty), inside)
