"""Applies the scales of an FP8 GEMM that was made without them."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.pdl import await_inputs, pdl_options

BLOCK = 2048


def rescale(y: Tensor, token_scales: Tensor, output_scales: Tensor, bias: Tensor | None) -> None:
    """In place on y [tokens, outputs]."""
    tokens, outputs = y.shape
    rescale_kernel[tokens, triton.cdiv(outputs, BLOCK)](
        y, token_scales, output_scales, bias, OUTPUTS=outputs, BLOCK=BLOCK, **pdl_options(y.device)
    )


@triton.jit
def rescale_kernel(
    y: tl.tensor, token_scales: tl.tensor, output_scales: tl.tensor, bias: tl.tensor,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = y + token * OUTPUTS + column, column < OUTPUTS
    scales = tl.load(output_scales + column, inside, 0.0)
    await_inputs(PDL)
    total = tl.load(at, inside, 0.0).to(tl.float32) * (scales * tl.load(token_scales + token))
    if bias is not None:
        total += tl.load(bias + column, inside, 0.0).to(tl.float32)
    tl.store(at, total.to(y.dtype.element_ty), inside)
