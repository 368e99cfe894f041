"""Kernels that take a token each, for layers that differ from Llama's. `variant_reference` has their shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.changes import HEADER, NO_CHANGES, STRIDE, Changes
from loramux.kernels.lookup import BIAS, GAIN, MAX_SLICES, NORM, locate, read_field
from loramux.kernels.operands import Placement
from loramux.kernels.rows import FP8_MAX
from loramux.kernels.variant_reference import Heads, OutputNorm

COLUMNS = 2048  # for a thread block, where no norm needs more of them together


def settle(y: Tensor, norm: OutputNorm | None, changes: Changes = NO_CHANGES, skip: int = 0) -> None:
    """Finish y for each token's adapter and normalize it, in place.

    An adapter's own weights for these norms lie `skip` elements into its norm vector. With no delta in `changes`, y
    is no product, and is only normalized.
    """
    weight, eps, groups, bare, gated = norm or (None, 0.0, (0,), 0, False)
    width = COLUMNS if weight is None else weight.shape[1]
    block = triton.next_power_of_2(width)
    together = max(COLUMNS // block, 1)
    settle_kernel[(len(y), triton.cdiv(y.shape[1], together * width))](
        *changes, y, weight, eps, SKIP=skip, OUTPUTS=y.shape[1], WIDTH=width, FIRST=groups[0], NORMED=sum(groups),
        BARE=bare, GATED=gated, GROUPS=together, BLOCK=block, num_warps=min(together * block // 512, 32),
        **chained(y.device),
    )  # fmt: skip


def gelu(y: Tensor) -> Tensor:
    width = y.shape[1] // 2
    out = y.new_empty(len(y), width)
    gelu_kernel[(len(y), triton.cdiv(width, COLUMNS))](y, out, WIDTH=width, BLOCK=COLUMNS, **chained(y.device))
    return out


def turn(y: Tensor, to: Placement, heads: Heads) -> None:
    count, (kv_heads, padded) = to.queries.shape[1], to.cache.shape[-2:]
    block = triton.next_power_of_2(padded)
    together = max(COLUMNS // block, 1)
    turn_kernel[(len(y), triton.cdiv(count + 2 * kv_heads, together))](
        y, to.angles, to.positions, to.slots, to.queries, *to.cache, 1 / heads.key_scale, 1 / heads.value_scale,
        HEADS=count, KV_HEADS=kv_heads, WIDTH=heads.width, PADDED=padded, HALF=to.angles.shape[1] // 2,
        INTERLEAVED=heads.interleaved, FP8=to.cache.dtype == torch.float8_e4m3fn, BLOCK_HEADS=together, BLOCK=block,
        GATES=count * heads.gated, **chained(y.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["site", "following"])
def settle_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, site: tl.tensor, following: tl.tensor,
    y: tl.tensor, weight: tl.tensor, eps: float, SKIP: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, NORMED: tl.constexpr, BARE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    GATED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    group, place = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, BLOCK)[None, :]
    column = group * WIDTH + place
    at, inside = tl.program_id(0) * OUTPUTS + column, (place < WIDTH) & (column < OUTPUTS)
    await_inputs(CHAINED)
    x = tl.load(y + at, inside, 0.0).to(tl.float32)
    if header is not None:
        adapter = tl.load(header + HEADER + tl.program_id(0))
    if delta is not None:
        x += tl.load(delta + at, inside & (adapter >= 0), 0.0).to(tl.float32)
        gains, biases = read_field(arena, adapter, site, GAIN), read_field(arena, adapter, site, BIAS)
        x *= tl.load(locate(arena, adapter, gains, tl.float32) + column, inside & (gains != 0), 1.0)
        x += tl.load(locate(arena, adapter, biases, tl.float32) + column, inside & (biases != 0), 0.0)
        sums = tl.load(header + STRIDE) * MAX_SLICES
        for start in range(tl.program_id(1) * 256, sums, tl.num_programs(1) * 256):  # ready for the next shrink
            cleared = start + tl.arange(0, 256)
            tl.store(shrunk + tl.program_id(0) * sums + cleared, 0, cleared < sums)
    if weight is not None:
        if header is not None:
            own = read_field(arena, adapter, site, NORM)
            weight = tl.where(own != 0, locate(arena, adapter, own, weight.dtype.element_ty) + SKIP, weight)
        gain = tl.load(weight + tl.where(group < FIRST, 0, WIDTH) + place, inside & (group < NORMED), 1.0)
        normed = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * gain.to(tl.float32)
        if GATED:
            normed = tl.where((group < FIRST) & (group % 2 == 1), x, normed)
        x = tl.where(group < NORMED + BARE, normed, x)
    tl.store(y + at, x.to(y.dtype.element_ty), inside)


@triton.jit
def gelu_gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """(1 + tanh(z)) / 2 is sigmoid(2z), and the first constant is twice the root of 2 over pi."""
    return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up


@triton.jit
def gelu_kernel(y: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    gate = tl.load(y + row * 2 * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(y + row * 2 * WIDTH + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gelu_gated(gate, up).to(out.dtype.element_ty), column < WIDTH)


@triton.jit
def turn_kernel(
    y: tl.tensor, angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_gain: float, value_gain: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, FP8: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    GATES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, place = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    if INTERLEAVED:
        pair, is_low, partner = place // 2, place % 2 == 0, place ^ 1
    else:
        pair, is_low, partner = place % HALF, place < HALF, (place + HALF) % (2 * HALF)
    angle = angles + tl.load(positions + row) * 2 * HALF + pair
    cos, sin = tl.load(angle, place < 2 * HALF, 1.0), tl.load(angle + HALF, place < 2 * HALF, 0.0)
    cached = tl.load(slots + row).to(tl.int64) * KV_HEADS
    is_query, is_value, live = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
    turned = (place < 2 * HALF) & (head < HEADS + KV_HEADS)
    await_inputs(CHAINED)
    start = y + (row * (HEADS + GATES + 2 * KV_HEADS) + head + tl.minimum(head, GATES)) * WIDTH
    x = tl.load(start + place, live & (place < WIDTH), 0.0).to(tl.float32)
    other = tl.load(start + partner, turned, 0.0).to(tl.float32)
    x = tl.where(turned, x * cos + other * tl.where(is_low, -sin, sin), x)
    inside = live & (place < PADDED)
    tl.store(queries + (row * HEADS + head) * PADDED + place, x.to(queries.dtype.element_ty), inside & is_query)
    if FP8:
        x = tl.clamp(x * tl.where(is_value, value_gain, key_gain), -FP8_MAX, FP8_MAX)
    stored = x.to(keys.dtype.element_ty)
    tl.store(keys + (cached + head - HEADS) * PADDED + place, stored, inside & ~is_query & ~is_value)
    tl.store(values + (cached + head - HEADS - KV_HEADS) * PADDED + place, stored, inside & is_value)
