"""The MoE router on the GPU: its GEMM in float32, then a thread block for each token that picks the top-k experts.

The GEMM is too small to fill a card, so it is split-K, and the second kernel adds the partial sums. Each has
the adapters' part of its inputs in it too, so those take no kernel of their own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora.epilogue import HEADER, NO_LORA, Epilogue
from loramux.kernels.lora.lookup import BIAS, GAIN, locate, read_field
from loramux.kernels.lora.row_slots import gather, open_runs
from loramux.kernels.moe import operands
from loramux.kernels.moe.operands import Routes, Routing
from loramux.kernels.pdl import await_inputs, pdl_options

FEW_TOKENS = 1024
BLOCK_INPUTS = 128
SLOTS = tl.constexpr(64)
SUMMED = tl.constexpr(16)  # terms that tensor cores add at a time, which must be grouped alike in any batch
LEAST_TOTAL = tl.constexpr(operands.LEAST_TOTAL)
LEAST_KEY = tl.constexpr(-(1 << 31) + 1)


def partial_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, batch_invariant: bool = False, epilogue: Epilogue = NO_LORA
) -> Tensor:
    """[splits, tokens, experts] float32, whose sum is (weight + scale·B·A)·x + bias, for x [tokens, hidden]."""
    (tokens, hidden), experts = x.shape, len(weight)
    rows, columns, splits = (16, 32, 8) if tokens <= FEW_TOKENS or batch_invariant else (64, 64, 2)
    splits = min(splits, triton.cdiv(hidden, BLOCK_INPUTS))
    partials = x.new_empty(splits, tokens, experts, dtype=torch.float32)
    logits_kernel[triton.cdiv(tokens, rows), triton.cdiv(experts, columns), splits](
        epilogue.header, epilogue.arena, epilogue.linear, x, weight, bias, partials, tokens,
        EXPERTS=experts, INPUTS=hidden, SPLITS=splits, ROWS=rows, COLUMNS=columns, BLOCK=BLOCK_INPUTS,
        **pdl_options(x.device),
    )  # fmt: skip
    return partials


def route(partials: Tensor, routing: Routing, counts: Tensor, epilogue: Epilogue = NO_LORA) -> Routes:
    """As `reference.route`, after each token's gain and bias. It also zeroes the two `counts` that sorting adds to."""
    splits, tokens, experts = partials.shape
    chosen = partials.new_empty(tokens, routing.top, dtype=torch.int32) if routing.record is None else routing.record
    routes = Routes(chosen[:tokens], partials.new_empty(tokens, routing.top))
    block = triton.next_power_of_2(experts)
    route_kernel[(tokens,)](
        epilogue.header, epilogue.arena, epilogue.linear, partials, routing.correction, routing.gains, *routes, counts,
        float(routing.scale), EXPERTS=experts, SPLITS=splits, TOP=routing.top, SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups, BEST=routing.group_best,
        BLOCK=block, BLOCK_GROUPS=triton.next_power_of_2(routing.groups),
        num_warps=max(block // 256, 1), **pdl_options(partials.device),
    )  # fmt: skip
    return routes


@triton.jit
def _partial_gemm(
    rows: tl.tensor, live: tl.tensor, weights: tl.tensor, used: tl.tensor,
    INPUTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Over this block's split of the inputs. The pointers are [rows, 1] and [1, columns], each with its mask."""
    STEPS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    total, split = tl.zeros([rows.shape[0], weights.shape[1]], tl.float32), tl.program_id(2)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        column = step * BLOCK + tl.arange(0, BLOCK)
        across, down = column[None, :], column[:, None]
        inputs = tl.load(rows + across, live & (across < INPUTS), 0.0)
        total = tl.dot(inputs, tl.load(weights + down, used & (down < INPUTS), 0.0), total)
    return total


@triton.jit(do_not_specialize=["linear", "tokens"])
def logits_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor,
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, partials: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    row, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    token, expert = row[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, live, inside = x + token * INPUTS, token < tokens, expert < EXPERTS
    if header is not None:
        runs = open_runs(header, arena, linear, row, tokens, SUMMED)
    await_inputs(PDL)
    total = _partial_gemm(rows, live, weight + expert * INPUTS, inside, INPUTS, SPLITS, BLOCK)
    if header is not None:
        coarse, fine = tl.zeros_like(total), tl.zeros_like(total)  # a choice between experts can turn on a last bit
        for first in tl.range(0, runs.slots, SLOTS, num_stages=1, disable_licm=True):
            member, used, scale, a, b = gather(runs, arena, linear, first + tl.arange(0, SLOTS), INPUTS, EXPERTS, DTYPE)
            expand = tl.load(b[:, None] + expert, used[:, None] & inside, 0.0)
            shrunk = _partial_gemm(rows, live, a[None, :], used[None, :], INPUTS, SPLITS, BLOCK)
            shrunk = tl.where(member, shrunk * scale[None, :], 0.0)
            rounded = shrunk.to(DTYPE)
            coarse = tl.dot(rounded, expand, coarse)
            fine = tl.dot((shrunk - rounded.to(tl.float32)).to(DTYPE), expand, fine)
        total += coarse + fine
    if bias is not None:
        total += tl.load(bias + expert, inside & (split == 0), 0.0).to(tl.float32)
    tl.store(partials + (split * tokens + token) * EXPERTS + expert, total, live & inside)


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


@triton.jit(do_not_specialize=["linear"])
def route_kernel(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, partials: tl.tensor,
    correction: tl.tensor, gains: tl.tensor, chosen: tl.tensor, weights: tl.tensor, counts: tl.tensor, scale: float,
    EXPERTS: tl.constexpr, SPLITS: tl.constexpr, TOP: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST: tl.constexpr, BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    inside = expert < EXPERTS
    if header is not None:
        adapter = tl.load(header + HEADER + token)
        gain, bias = read_field(arena, adapter, linear, GAIN), read_field(arena, adapter, linear, BIAS)
        gain = tl.load(locate(arena, adapter, gain, tl.float32) + expert, inside & (gain != 0), 1.0)
        bias = tl.load(locate(arena, adapter, bias, tl.float32) + expert, inside & (bias != 0), 0.0)
    await_inputs(PDL)
    logits = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(partials + (split * tl.num_programs(0) + token) * EXPERTS + expert, inside, 0.0)
    if header is not None:
        logits = logits * gain + bias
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
