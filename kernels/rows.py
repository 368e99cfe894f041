"""Kernels that take a token each. `reference` has the same functions, with their shapes.

Given `changes`, each first finishes y for the token's adapter. Given `plain`, it also writes its result there
unquantized, for the shrink.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels import operands
from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.changes import NO_CHANGES, Changes, clear_shrunk, load_finished, open_change
from loramux.kernels.lookup import NORM, locate, read_field
from loramux.kernels.operands import Input, Norm, Placement

FP8_MAX = tl.constexpr(operands.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(operands.SMALLEST_PEAK)


def new_input(like: Tensor, width: int, fp8: bool, span: int = 0) -> Input:
    if not fp8:
        return Input(like.new_empty(len(like), width))
    values = like.new_empty(len(like), width, dtype=torch.float8_e4m3fn)
    return Input(values, like.new_empty((len(like), width // span) if span else len(like), dtype=torch.float32))


def _row_options(x: Tensor, width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32), **chained(x.device)}


def quantize(x: Tensor, span: int = 0) -> Input:
    """With a `span`, a power of two that divides the width, each run of so many values has a scale of its own."""
    out = new_input(x, x.shape[1], fp8=True, span=span)
    quantize_kernel[(len(x),)](x, out.values, out.scales, SPAN=span, **_row_options(x, x.shape[1]))
    return out


def add_norm(
    y: Tensor, hidden: Tensor, norm: Norm, fp8: bool, changes: Changes = NO_CHANGES, plain: Tensor | None = None
) -> Input:
    out = new_input(y, y.shape[1], fp8)
    add_norm_kernel[(len(y),)](*changes, y, hidden, *norm, out.values, out.scales, plain, **_row_options(y, y.shape[1]))
    return out


def activate(y: Tensor, fp8: bool) -> Input:
    return activate_into(y, new_input(y, y.shape[1] // 2, fp8))


def activate_into(
    y: Tensor, out: Input, changes: Changes = NO_CHANGES, plain: Tensor | None = None, marks: Tensor | None = None
) -> Input:
    """A row that `marks` has a one for has its 16-bit result already, and is only rounded to FP8."""
    activate_kernel[(len(y),)](*changes, y, *out, plain, marks, **_row_options(y, y.shape[1] // 2))
    return out


def rotate(y: Tensor, to: Placement, changes: Changes = NO_CHANGES) -> None:
    heads, (kv_heads, head_dim) = to.queries.shape[1], to.cache.shape[-2:]
    rotate_kernel[(len(y),)](
        *changes, y, to.angles, to.positions, to.slots, to.queries, *to.cache,
        HEADS=heads, KV_HEADS=kv_heads, HALF=head_dim // 2,
        BLOCK_HEADS=triton.next_power_of_2(heads + 2 * kv_heads), BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
        num_warps=8, **chained(y.device),
    )  # fmt: skip


@triton.jit
def fp8_scale(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, SMALLEST_PEAK) * (1 / FP8_MAX)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _store_input(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, plain: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SPAN: tl.constexpr = 0,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    if plain is not None:
        tl.store(plain + row * WIDTH + column, x.to(plain.dtype.element_ty), column < WIDTH)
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
    SPAN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    row = tl.load(x + tl.program_id(0) * WIDTH + column, column < WIDTH, 0.0)
    _store_input(row.to(tl.float32), values, scales, None, WIDTH, BLOCK, SPAN)


@triton.jit(do_not_specialize=["site", "following"])
def add_norm_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, site: tl.tensor, following: tl.tensor,
    y: tl.tensor, hidden: tl.tensor, weight: tl.tensor, eps: float, values: tl.tensor, scales: tl.tensor,
    plain: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    change, gain = open_change(header), tl.load(weight + column, inside, 0.0)
    await_inputs(CHAINED)
    before = tl.load(hidden + at, inside, 0.0)
    own_norm = 0 if arena is None else read_field(arena, change.adapter, following, NORM)
    finished, _ = load_finished(y, delta, column, 0, inside, change, arena, site, WIDTH)
    if arena is not None and own_norm != 0:
        gain = tl.load(locate(arena, change.adapter, own_norm, gain.dtype) + column, inside, 0.0)
    after = (before.to(tl.float32) + finished).to(before.dtype)
    tl.store(hidden + at, after, inside)
    clear_shrunk(shrunk, change)
    x = after.to(tl.float32)
    _store_input(x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, values, scales, plain, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["site", "following"])
def activate_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, site: tl.tensor, following: tl.tensor,
    y: tl.tensor, values: tl.tensor, scales: tl.tensor, plain: tl.tensor, marks: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    change, done = open_change(header), 0 if marks is None else tl.load(marks + tl.program_id(0))
    await_inputs(CHAINED)
    if marks is not None and done != 0:
        clear_shrunk(shrunk, change)
        if plain is not None:
            x = tl.load(plain + tl.program_id(0) * WIDTH + column, column < WIDTH, 0.0)
            _store_input(x.to(tl.float32), values, scales, None, WIDTH, BLOCK)
    else:
        gate, up = load_finished(y, delta, column, WIDTH, column < WIDTH, change, arena, site, 2 * WIDTH)
        clear_shrunk(shrunk, change)
        _store_input(gated(gate, up), values, scales, plain, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["site", "following"])
def rotate_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, site: tl.tensor, following: tl.tensor,
    y: tl.tensor, angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    OUTPUTS: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    row, head, pair = tl.program_id(0), tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    change, position, slot = open_change(header), tl.load(positions + row), tl.load(slots + row)
    await_inputs(CHAINED)
    column, inside = head * 2 * HALF + pair, (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    angle, is_value = angles + position * 2 * HALF + pair, head >= HEADS + KV_HEADS
    cos, sin = tl.load(angle, pair < HALF, 0.0), tl.load(angle + HALF, pair < HALF, 0.0)
    low, high = load_finished(y, delta, column, HALF, inside, change, arena, site, OUTPUTS)
    cos, sin, cached = tl.where(is_value, 1.0, cos), tl.where(is_value, 0.0, sin), slot.to(tl.int64) * KV_HEADS
    clear_shrunk(shrunk, change)
    low, high = (low * cos - high * sin).to(y.dtype.element_ty), (high * cos + low * sin).to(y.dtype.element_ty)
    _store_heads(queries, row * HEADS + head, pair, low, high, inside & (head < HEADS), HALF)
    _store_heads(keys, cached + head - HEADS, pair, low, high, inside & (head >= HEADS) & ~is_value, HALF)
    _store_heads(values, cached + head - HEADS - KV_HEADS, pair, low, high, inside & is_value, HALF)


@triton.jit
def _store_heads(
    out: tl.tensor, head: tl.tensor, pair: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(out + head * 2 * HALF + pair, low, mask)
    tl.store(out + head * 2 * HALF + HALF + pair, high, mask)
