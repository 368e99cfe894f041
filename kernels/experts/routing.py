"""The router on the GPU: its product in float32, then a thread block for each token that chooses the experts.

The product is too small to fill a card, so its inputs are split, and the second kernel adds the shares. That one is
also the expand of the router's adapters, as a router is narrower than the dense kernels' tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.chaining import await_inputs, chained
from loramux.kernels.changes import NO_CHANGES, Change, Changes, clear_shrunk, open_change
from loramux.kernels.experts import operands
from loramux.kernels.experts.operands import Routes, Routing
from loramux.kernels.lookup import BIAS, GAIN, RANK, RANK_STEP, SCALE, SLICES, B, locate, read_field
from loramux.kernels.low_rank import FIXED_POINT

FEW_TOKENS = 256
BLOCK_INPUTS = 128
LEAST_TOTAL = tl.constexpr(operands.LEAST_TOTAL)
LEAST_KEY = tl.constexpr(-(1 << 31) + 1)


def logit_shares(x: Tensor, weight: Tensor, bias: Tensor | None = None, ordered: bool = False) -> Tensor:
    """[splits, tokens, experts] float32, whose sum is x [tokens, hidden] times weight [experts, hidden], plus bias."""
    (tokens, hidden), experts = x.shape, len(weight)
    rows, columns, splits = (16, 32, 8) if tokens <= FEW_TOKENS or ordered else (64, 64, 2)
    splits = min(splits, triton.cdiv(hidden, BLOCK_INPUTS))
    shares = x.new_empty(splits, tokens, experts, dtype=torch.float32)
    logits_kernel[triton.cdiv(tokens, rows), triton.cdiv(experts, columns), splits](
        x, weight, bias, shares, tokens, EXPERTS=experts, INPUTS=hidden, SPLITS=splits,
        ROWS=rows, COLUMNS=columns, BLOCK=BLOCK_INPUTS, **chained(x.device),
    )  # fmt: skip
    return shares


def route(shares: Tensor, routing: Routing, counts: Tensor, changes: Changes = NO_CHANGES) -> Routes:
    """As `reference.route`, after each token's adapter. It also zeroes the two `counts` that sorting adds to.

    `changes.shrunk` holds the router's A·x, and is left zero. Of `changes.delta`, only the dtype is used.
    """
    splits, tokens, experts = shares.shape
    routes = Routes(shares.new_empty(tokens, routing.top, dtype=torch.int32), shares.new_empty(tokens, routing.top))
    block = triton.next_power_of_2(experts)
    route_kernel[(tokens,)](
        *changes[:5], shares, routing.correction, routing.gains, *routes, counts, float(routing.scale),
        EXPERTS=experts, SPLITS=splits, TOP=routing.top, SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups, BEST=routing.group_best,
        BLOCK=block, BLOCK_GROUPS=triton.next_power_of_2(routing.groups),
        num_warps=max(block // 256, 1), **chained(shares.device),
    )  # fmt: skip
    return routes


@triton.jit(do_not_specialize=["tokens"])
def logits_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, shares: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, split = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2)
    await_inputs(CHAINED)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        column = step * BLOCK + tl.arange(0, BLOCK)
        across, down = column[None, :], column[:, None]
        inputs = tl.load(x + token * INPUTS + across, (token < tokens) & (across < INPUTS), 0.0)
        weights = tl.load(weight + expert * INPUTS + down, (expert < EXPERTS) & (down < INPUTS), 0.0)
        total = tl.dot(inputs, weights, total)
    if bias is not None:
        total += tl.load(bias + expert, (expert < EXPERTS) & (split == 0), 0.0).to(tl.float32)
    tl.store(shares + (split * tokens + token) * EXPERTS + expert, total, (token < tokens) & (expert < EXPERTS))


@triton.jit
def _adapted(
    logits: tl.tensor, expert: tl.tensor, change: Change, arena: tl.tensor, shrunk: tl.tensor, site: tl.tensor,
    EXPERTS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """gain·(logits + scale·B·A·x) + bias."""
    adapter, inside = change.adapter, expert < EXPERTS
    b = locate(arena, adapter, read_field(arena, adapter, site, SLICES + B), DTYPE)
    scale = read_field(arena, adapter, site, SLICES + SCALE).to(tl.float32, bitcast=True) / FIXED_POINT
    gain, bias = read_field(arena, adapter, site, GAIN), read_field(arena, adapter, site, BIAS)
    for first in range(0, read_field(arena, adapter, site, SLICES + RANK), RANK_STEP):
        rank = first + tl.arange(0, RANK_STEP)[:, None]
        low_rank = tl.load(shrunk + tl.program_id(0) * change.sums + rank).to(tl.float32) * scale
        logits += tl.sum(tl.load(b + rank * EXPERTS + expert[None, :], inside[None, :], 0.0) * low_rank, 0)
    logits *= tl.load(locate(arena, adapter, gain, tl.float32) + expert, inside & (gain != 0), 1.0)
    return logits + tl.load(locate(arena, adapter, bias, tl.float32) + expert, inside & (bias != 0), 0.0)


@triton.jit
def _places(merits: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """0 for the best that is allowed, 1 for the next, and so on to COUNT - 1. The others get -1.

    Merits are compared as integers, so that even a row of NaN gives each place to exactly one.
    """
    bits, index = merits.to(tl.int32, bitcast=True), tl.arange(0, BLOCK)
    keys = tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), LEAST_KEY + 1)
    keys, places = tl.where(allowed, keys, LEAST_KEY), tl.full([BLOCK], -1, tl.int32)
    for place in tl.static_range(COUNT):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, BLOCK))
        keys, places = tl.where(best, LEAST_KEY, keys), tl.where(best, place, places)
    return places


@triton.jit
def _in_best_groups(
    merits: tl.tensor, expert: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group = tl.arange(0, BLOCK_GROUPS)
    member = expert[None, :] // SIZE == group[:, None]
    own = tl.where(member, merits[None, :], -float("inf"))
    best = tl.max(own, 1)
    if BEST == 2:
        first = tl.min(tl.where(own == best[:, None], expert[None, :], SIZE * GROUPS), 1)
        best += tl.max(tl.where(expert[None, :] == first[:, None], -float("inf"), own), 1)
    places = _places(best, group < GROUPS, TOP_GROUPS, BLOCK_GROUPS)
    return tl.max(tl.where(member, places[:, None], -1), 0) >= 0


@triton.jit(do_not_specialize=["site"])
def route_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, like: tl.tensor, site: tl.tensor, shares: tl.tensor,
    correction: tl.tensor, gains: tl.tensor, chosen: tl.tensor, weights: tl.tensor, counts: tl.tensor, scale: float,
    EXPERTS: tl.constexpr, SPLITS: tl.constexpr, TOP: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST: tl.constexpr, BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, change = tl.program_id(0), tl.arange(0, BLOCK), open_change(header)
    inside = expert < EXPERTS
    await_inputs(CHAINED)
    logits = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(shares + (split * tl.num_programs(0) + token) * EXPERTS + expert, inside, 0.0)
    if header is not None:
        logits = _adapted(logits, expert, change, arena, shrunk, site, EXPERTS, like.dtype.element_ty)
        tl.debug_barrier()  # every thread has read the sums
        clear_shrunk(shrunk, change)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(inside, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits, allowed = scores, inside
    if correction is not None:
        merits += tl.load(correction + expert, inside, 0.0)
    if TOP_GROUPS < GROUPS:
        allowed = _in_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, BEST, BLOCK_GROUPS)
    place = _places(merits, allowed, TOP, BLOCK)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0)) + LEAST_TOTAL
    if gains is not None:
        scores *= tl.load(gains + expert, inside, 0.0)
    tl.store(chosen + token * TOP + place, expert, place >= 0)
    tl.store(weights + token * TOP + place, scores * scale, place >= 0)
    tl.store(counts + tl.arange(0, 2), 0, token == 0)
