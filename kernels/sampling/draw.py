"""The Gumbel draw: each block's best token within the row's limit, and then the best of those.

Top-p alone needs no limit. The best of all tokens is drawn, and one pass over the row says whether it is in the
nucleus, as it is with probability p. If it is not, neither is any token as deep, so the best of the others is tried.
The noise stays the same, so this ends with the very token that is the nucleus's best.
"""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.sampling.layout import (
    BLOCK,
    BLOCK_BEST,
    BLOCK_DRAWN,
    BLOCK_PEAK,
    INF,
    LIMIT,
    LOG_TOTAL,
    MOST_BLOCKS,
    PARTIAL_SIZE,
    RAW_PEAK,
    SUMMARY_SIZE,
    TOKEN,
    TOP_P,
    WANTS_SCORES,
    depth_of,
    first_largest,
    load_logits,
    mass_of,
    needs_limit,
    nucleus_mass,
    readable,
    scale_of,
    settings_of,
    store_token,
)


@triton.jit
def _noise(key: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """As in `reference.gumbel_argmax`."""
    bits = key.to(tl.uint64) + columns.to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    high = ((bits ^ (bits >> 31)) >> 32).to(tl.uint32)
    uniform = tl.minimum((high.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))  # -log(1 - u) near 0
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit
def _best(depths: tl.tensor, columns: tl.tensor, limit: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best, token = first_largest(tl.where(depths <= limit, _noise(key, columns) - depths, -INF), columns)
    return best, token


@triton.jit(do_not_specialize=["width"])
def draw_kernel(x, rows, partials, summaries, x_stride, width, PDL: tl.constexpr):  # type: ignore[no-untyped-def]
    await_inputs(PDL)
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    key, _, settings = settings_of(rows, row)
    summary, partial = summaries + row * SUMMARY_SIZE, partials + (row * tl.num_programs(0) + block) * PARTIAL_SIZE
    scale, limit = scale_of(settings, summary), tl.load(summary + LIMIT)
    draws = (key != 0) & (depth_of(tl.load(partial + BLOCK_PEAK), scale) <= limit)
    wants_scores = tl.load(settings + WANTS_SCORES) != 0
    best, token = tl.full([], -INF, tl.float32), tl.zeros([], tl.int32)
    if (draws | wants_scores) & (tl.load(summary + TOKEN) >= 0):
        x += row * x_stride
        columns = block * BLOCK + tl.arange(0, BLOCK)
        depths = depth_of(load_logits(x, columns, width), scale)
        if wants_scores:
            tl.store(x + columns, tl.where(depths <= limit, -depths, -INF), readable(columns, width))
        if draws:
            best, token = _best(depths, columns, limit, key)
    tl.store(partial + BLOCK_BEST, best)
    tl.store(partial + BLOCK_DRAWN, token.to(tl.float32))


@triton.jit
def _is_in_nucleus(
    depth: tl.tensor, x: tl.tensor, width: tl.tensor, scale: tl.tuple, top_p: tl.tensor, THREADS: tl.constexpr
) -> tl.tensor:
    total, above = tl.zeros([THREADS], tl.int64), tl.zeros([THREADS], tl.int64)
    offsets = tl.arange(0, THREADS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    ahead = load_logits(x, offsets, width)
    for start in range(0, tl.where(depth > 0, width, 0), THREADS * 8):  # the peak always is
        depths = depth_of(ahead, scale)
        ahead = load_logits(x, start + THREADS * 8 + offsets, width)
        masses = mass_of(depths)
        total += tl.sum(masses, 1)
        above += tl.sum(tl.where(depths < depth, masses, 0), 1)
    return tl.sum(above) < nucleus_mass(tl.sum(total), top_p)


@triton.jit(do_not_specialize=["width"])
def pick_kernel(  # type: ignore[no-untyped-def]
    x, logits, rows, partials, summaries, drawn, last_tokens,
    x_stride, logits_stride, width, THREADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One thread block for each row."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    key, slot, settings = settings_of(rows, row)
    summary, top_p = summaries + row * SUMMARY_SIZE, tl.load(settings + TOP_P)
    if (key != 0) & (tl.load(summary + TOKEN) >= 0):
        blocks, count = tl.arange(0, MOST_BLOCKS), tl.cdiv(width, BLOCK)
        own = partials + (row * count + blocks) * PARTIAL_SIZE
        bests = tl.load(own + BLOCK_BEST, blocks < count, -INF)
        tokens = tl.load(own + BLOCK_DRAWN, blocks < count, 0.0).to(tl.int32)
        token = first_largest(bests, tokens)[1]
        x += row * x_stride
        scale, rejected = scale_of(settings, summary), tl.full([], INF, tl.float32)  # the least depth known to be out
        undecided = (top_p < 1) & (not needs_limit(settings))
        while undecided:
            depth = depth_of(tl.load(x + token).to(tl.float32), scale)
            if depth >= rejected:  # its block draws again. The others' tokens are still their best, or bound that
                columns = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
                limit = (rejected.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
                best, other = _best(depth_of(load_logits(x, columns, width), scale), columns, limit, key)
                again = blocks == token // BLOCK
                bests, tokens = tl.where(again, best, bests), tl.where(again, other, tokens)
                token = first_largest(bests, tokens)[1]
            else:
                undecided = not _is_in_nucleus(depth, x, width, scale, top_p, THREADS)
                rejected = depth
        tl.store(summary + TOKEN, token.to(tl.float32))
        normalizers = tl.load(summary + RAW_PEAK), tl.load(summary + LOG_TOTAL)
        logits += row * logits_stride
        store_token(token, logits, normalizers, settings, summary, drawn + row, last_tokens + slot)
