"""Plain torch versions of `rows` and `products`. They are the CPU path, and what the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.operands import FP8_BLOCK, FP8_MAX, INT8_MAX, SMALLEST_PEAK, Input, Norm, Placement
from loramux.kernels.packing import fp8_over_256


def quantize(x: Tensor) -> Input:
    """Round each row of x [tokens, width] to FP8, scaled so that its largest value is FP8's."""
    x = x.float()
    # A product, as torch divides by a number differently on a CPU and on a GPU, and both must give the same weights.
    scales = x.abs().amax(1).clamp(min=SMALLEST_PEAK) * (1 / FP8_MAX)
    return Input((x / scales[:, None]).to(torch.float8_e4m3fn), scales)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """RMS norm, in float32."""
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


def add_norm(y: Tensor, hidden: Tensor, norm: Norm, fp8: bool) -> Input:
    """Add y to hidden in place, and return its norm. Both are [tokens, hidden]."""
    x = normalize(hidden.add_(y), norm)
    return quantize(x) if fp8 else Input(x.to(y.dtype))


def activate(y: Tensor, fp8: bool) -> Input:
    """silu(gate) * up, for y [tokens, gate and up]."""
    gate, up = y.float().chunk(2, dim=1)
    x = functional.silu(gate) * up
    return quantize(x) if fp8 else Input(x.to(y.dtype))


def rotate(y: Tensor, to: Placement) -> None:
    """Rotate the queries and keys of y [tokens, q, k and v], and store all three."""
    heads, (kv_heads, head_dim) = to.queries.shape[1], to.cache.shape[-2:]
    turned, values = y.unflatten(1, (-1, head_dim)).split([heads + kv_heads, kv_heads], dim=1)
    cos, sin = to.angles[to.positions, None].chunk(2, dim=2)
    low, high = turned.chunk(2, dim=2)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(y.dtype)
    to.queries.copy_(turned[:, :heads])
    cache = to.cache.flatten(1, 2)
    cache[0, to.slots], cache[1, to.slots] = turned[:, heads:], values


def fp8_product(x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x [tokens, inputs] times weight [outputs, inputs], both FP8; scales and bias are [outputs]."""
    assert x.scales is not None
    y = functional.linear(x.values.float(), weight.float()) * x.scales[:, None] * scales
    return (y if bias is None else y + bias).to(dtype)


def decode_blocks(weight: Tensor, scales: Tensor) -> Tensor:
    """In float32, from FP8 with scales [blocks down, blocks across]."""
    blocks = fp8_over_256(weight).view(len(scales), FP8_BLOCK, -1, FP8_BLOCK)
    return blocks.mul_(256 * scales[:, None, :, None]).view(weight.shape)


def block_product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs], rounded to FP8 in blocks, times a weight that `decode_blocks` reads."""
    values, x_scales = quantize(x.reshape(-1, FP8_BLOCK))
    assert x_scales is not None
    y = functional.linear((values.float() * x_scales[:, None]).view(x.shape), decode_blocks(weight, scales))
    return (y if bias is None else y + bias).to(x.dtype)


def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row of x to INT8, scaled so that its largest magnitude is 127. Returns the scales too."""
    x = x.float()
    scales = x.abs().amax(1).clamp(min=SMALLEST_PEAK) * (1 / INT8_MAX)
    return (x / scales[:, None]).round_().to(torch.int8), scales


def int8_product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """x [tokens, inputs], rounded to INT8, times weight [outputs, inputs] in INT8; scales and bias are [outputs]."""
    rounded, x_scales = quantize_int8(x)
    y = functional.linear(rounded.float(), weight.float()) * x_scales[:, None] * scales
    return (y if bias is None else y + bias).to(x.dtype)
