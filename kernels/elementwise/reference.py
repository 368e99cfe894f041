"""The per-token kernels in plain torch: the CPU path, and what the Triton ones are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.operands import (
    FP8_MAX,
    LIMIT,
    SMALLEST_PEAK,
    STEEPNESS,
    Activation,
    HeadLayout,
    Input,
    Norm,
    OutputNorm,
    Product,
    QkvTarget,
    Unscaled,
)


def quantize(x: Tensor) -> Input:
    """Round each row of x [tokens, width] to FP8, scaled so that its largest value is FP8's."""
    x = x.float()
    # Multiplied, as torch divides by a number differently on a CPU and on a GPU, and both must give the same weights.
    scales = x.abs().amax(1).clamp(min=SMALLEST_PEAK) * (1 / FP8_MAX)
    return Input((x / scales[:, None]).to(torch.float8_e4m3fn), scales)


def scaled(y: Product) -> Tensor:
    """With its scales applied, in place."""
    return y.values.copy_(y.values * y.output_scales * y.token_scales[:, None]) if isinstance(y, Unscaled) else y


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """In float32."""
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


def normalize_output(y: Tensor, norm: OutputNorm) -> None:
    """In place, on y [tokens, outputs]."""
    start = 0
    counted = [*zip(norm.weight, norm.groups, strict=True)]
    for weight, count in counted + ([(torch.ones_like(norm.weight[0]), norm.bare)] if norm.bare else []):
        step = 2 if norm.gated and not start else 1
        part = y[:, start : (start := start + count * len(weight))].unflatten(1, (count, len(weight)))[:, ::step]
        part.copy_(rms_norm(part, Norm(weight, norm.eps)))


def add_norm(product: Product, output_norm: OutputNorm | None, hidden: Tensor, norm: Norm, fp8: bool) -> Input:
    """Add y, after its own norm, to the residual stream in place, and return the norm of that. Both are as wide."""
    y = scaled(product)
    if output_norm:
        normalize_output(y, output_norm)
    x = rms_norm(hidden.add_(y), norm)
    return quantize(x) if fp8 else Input(x.to(y.dtype))


def activate(product: Product, activation: Activation, fp8: bool) -> Input:
    """activation(gate) * up, for y [tokens, gate and up]. With relu2, y has only up."""
    y = scaled(product)
    gate, up = (y.float(),) * 2 if activation == "relu2" else y.float().chunk(2, dim=1)
    if activation == "relu2":
        x = up.relu().square()
    elif activation == "clamped":
        gate = gate.clamp(max=LIMIT)
        x = gate * (STEEPNESS * gate).sigmoid() * (up.clamp(-LIMIT, LIMIT) + 1)
    else:
        x = (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up
    return quantize(x) if fp8 else Input(x.to(y.dtype))


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    """[tokens, heads * width]: x [tokens, heads, width] times the sigmoid or SiLU of gates that broadcast to it."""
    return (x * (functional.silu if silu else torch.sigmoid)(gates.float())).to(x.dtype).flatten(1)


def rope(product: Product, head_norm: OutputNorm | None, heads: HeadLayout, to: QkvTarget) -> None:
    """Normalize the heads of y [tokens, q, k and v], rotate its queries and keys, and store all three.

    As many of a head's first columns rotate as `to.cos_sin` has.
    """
    y = scaled(product)
    if head_norm:
        normalize_output(y, head_norm)
    count, (kv_heads, padded), dim = to.queries.shape[1], to.cache.shape[-2:], to.cos_sin.shape[1]
    x = y.unflatten(1, (-1, heads.width))
    if heads.gated:
        x = torch.cat([x[:, : 2 * count : 2], x[:, 2 * count :]], 1)
    x = functional.pad(x, (0, padded - heads.width)).float()  # always a copy
    rotated = x[:, : count + kv_heads, :dim]
    low, high = (rotated[..., 0::2], rotated[..., 1::2]) if heads.interleaved else rotated.chunk(2, dim=2)
    cos, sin = to.cos_sin[to.positions, None].chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    queries, keys, values = x.split_with_sizes([count, kv_heads, kv_heads], dim=1)
    if heads.query_growth:
        rate, span = heads.query_growth
        queries *= 1 + rate * (to.positions // span).log1p()[:, None, None]
    to.queries.copy_(queries)
    for half, new, scale in zip(to.cache, (keys, values), (heads.key_scale, heads.value_scale), strict=True):
        if half.dtype == torch.float8_e4m3fn:
            new = (new / scale).clamp(-FP8_MAX, FP8_MAX)
        half.flatten(0, 1)[to.slots] = new.to(half.dtype)
