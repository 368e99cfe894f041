"""Plain torch versions of `variant_rows`: the CPU path, and what those kernels are tested against."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.operands import FP8_MAX, Norm, Placement
from loramux.kernels.reference import normalize


class OutputNorm(NamedTuple):
    """RMS norms over equal groups of a product's columns. Columns past the last group are left alone."""

    weight: Tensor  # [len(groups), a group's width]
    eps: float
    groups: tuple[int, ...]  # how many consecutive groups take each row of the weight: at most two numbers
    bare: int = 0  # how many more follow those, and have no weight
    gated: bool = False  # of the first row's groups, every second holds gates, and is left alone


class Heads(NamedTuple):
    width: int  # in the product. Those of a Placement may be wider, and end in zeros
    interleaved: bool
    key_scale: float = 1.0  # an FP8 cache holds the keys over this
    value_scale: float = 1.0
    gated: bool = False  # in the product, each query is followed by as many gates


def normalize_output(y: Tensor, norm: OutputNorm) -> None:
    """In place, on y [tokens, outputs]."""
    start = 0
    counted = [*zip(norm.weight, norm.groups, strict=True)]
    for weight, count in counted + ([(torch.ones_like(norm.weight[0]), norm.bare)] if norm.bare else []):
        step = 2 if norm.gated and not start else 1
        part = y[:, start : (start := start + count * len(weight))].unflatten(1, (count, len(weight)))[:, ::step]
        part.copy_(normalize(part, Norm(weight, norm.eps)))


def gelu(y: Tensor) -> Tensor:
    """gelu(gate) * up, for y [tokens, gate and up]."""
    gate, up = y.float().chunk(2, dim=1)
    return (functional.gelu(gate, approximate="tanh") * up).to(y.dtype)


def gate(x: Tensor, gates: Tensor, silu: bool) -> Tensor:
    """[tokens, heads * width]: x [tokens, heads, width] times the sigmoid or SiLU of gates that broadcast to it."""
    return (x * (functional.silu if silu else torch.sigmoid)(gates.float())).to(x.dtype).flatten(1)


def turn(y: Tensor, to: Placement, heads: Heads) -> None:
    """As `reference.rotate`, on as many of a head's first columns as the angles have."""
    count, (kv_heads, padded), dim = to.queries.shape[1], to.cache.shape[-2:], to.angles.shape[1]
    x = y.unflatten(1, (-1, heads.width))
    if heads.gated:
        x = torch.cat([x[:, : 2 * count : 2], x[:, 2 * count :]], 1)
    x = functional.pad(x, (0, padded - heads.width)).to(torch.float32, copy=True)
    turned = x[:, : count + kv_heads, :dim]
    low, high = (turned[..., 0::2], turned[..., 1::2]) if heads.interleaved else turned.chunk(2, dim=2)
    cos, sin = to.angles[to.positions, None].chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    queries, keys, values = x.split_with_sizes([count, kv_heads, kv_heads], dim=1)
    to.queries.copy_(queries)
    for half, new, scale in zip(to.cache, (keys, values), (heads.key_scale, heads.value_scale), strict=True):
        if half.dtype == torch.float8_e4m3fn:
            new = (new / scale).clamp(-FP8_MAX, FP8_MAX)
        half.flatten(0, 1)[to.slots] = new.to(half.dtype)
