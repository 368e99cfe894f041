"""The quantized GEMMs in plain torch: the CPU path, and what the GPU's are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.elementwise.reference import quantize
from loramux.kernels.gemm.packing import fp8_over_256
from loramux.kernels.operands import FP8_BLOCK, INT8_MAX, SMALLEST_PEAK, Input


def fp8_gemm(x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs], both FP8; scales and bias are [outputs]."""
    assert x.scales is not None
    y = functional.linear(x.values.float(), weight.float()) * x.scales[:, None] * scales
    return (y if bias is None else y + bias).to(dtype)


def dequantize_blocks(weight: Tensor, scales: Tensor) -> Tensor:
    """In float32, from FP8 with scales [blocks down, blocks across]."""
    blocks = fp8_over_256(weight).view(len(scales), FP8_BLOCK, -1, FP8_BLOCK)
    return blocks.mul_(256 * scales[:, None, :, None]).view(weight.shape)


def block_fp8_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs], rounded to FP8 in blocks, times a weight that `dequantize_blocks` reads."""
    values, x_scales = quantize(x.reshape(-1, FP8_BLOCK))
    assert x_scales is not None
    y = functional.linear((values.float() * x_scales[:, None]).view(x.shape), dequantize_blocks(weight, scales))
    return (y if bias is None else y + bias).to(x.dtype)


def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row of x to INT8, scaled so that its largest magnitude is 127. Returns the scales too."""
    x = x.float()
    scales = x.abs().amax(1).clamp(min=SMALLEST_PEAK) * (1 / INT8_MAX)
    return (x / scales[:, None]).round_().to(torch.int8), scales


def int8_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs], rounded to INT8, times weight [outputs, inputs] in INT8; scales and bias are [outputs]."""
    rounded, x_scales = quantize_int8(x)
    y = functional.linear(rounded.float(), weight.float()) * x_scales[:, None] * scales
    return (y if bias is None else y + bias).to(x.dtype)
