"""Multiplies each head's output by its gates. `variant_reference` has the same function."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained

COLUMNS = 1024  # for a thread block


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    tokens, heads, width = x.shape
    out, strides = x.new_empty(tokens, heads * width), gates.expand_as(x).stride()
    gate_kernel[tokens, triton.cdiv(heads * width, COLUMNS)](
        x, gates, out, *x.stride()[:2], *strides, HEADS=heads, WIDTH=width, SILU=silu, BLOCK=COLUMNS,
        **chained(x.device),
    )  # fmt: skip
    return out


@triton.jit
def gate_kernel(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, X_ROW: tl.constexpr, X_HEAD: tl.constexpr,
    GATE_ROW: tl.constexpr, GATE_HEAD: tl.constexpr, GATE_PLACE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, place, inside = column // WIDTH, column % WIDTH, column < HEADS * WIDTH
    await_inputs(CHAINED)
    opening = tl.load(gates + row * GATE_ROW + (head * GATE_HEAD + place * GATE_PLACE), inside, 0.0).to(tl.float32)
    values = tl.load(x + row * X_ROW + (head * X_HEAD + place), inside, 0.0).to(tl.float32) * tl.sigmoid(opening)
    if SILU:
        values *= opening
    tl.store(out + row * (HEADS * WIDTH) + column, values.to(out.dtype.element_ty), inside)
