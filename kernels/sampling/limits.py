"""Finds the exact depth down to which top-k and top-p keep a row's tokens, by bisection, with no sort.

The k likeliest tokens lie in the k groups with the highest peaks, so top-k reads only those groups and their ties.
"""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.sampling.layout import (
    BLOCK,
    GROUP,
    INF,
    LIMIT,
    SUMMARY_SIZE,
    TOKEN,
    TOP_K,
    TOP_P,
    depth_of,
    load_logits,
    mass_of,
    needs_limit,
    nucleus_mass,
    scale_of,
    settings_of,
)

TILE = tl.constexpr(128)  # groups that are read at a time


@triton.jit
def _depths(among: tl.tuple, start: tl.tensor, scale: tl.tuple, LISTED: tl.constexpr) -> tl.tensor:
    """[TILE, GROUP] of the values in `count` groups. Unless LISTED, those are simply the first ones."""
    values, width, listed, count = among
    groups = start + tl.arange(0, TILE)
    if LISTED:
        groups = tl.load(listed + groups, groups < count, tl.cdiv(width, GROUP))
    return depth_of(load_logits(values, groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], width), scale)


@triton.jit
def _bisect(
    among: tl.tuple, scale: tl.tuple, target: tl.tensor, deepest: tl.tensor, LISTED: tl.constexpr, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The least depth down to which the values' number or mass reaches `target`, or else `deepest`.

    It halves a range of bit patterns, so it takes at most 31 rounds. The ends move on to depths that occur, which
    leaves about a dozen.
    """
    high = deepest.to(tl.int32, bitcast=True)
    low = tl.zeros_like(high)
    while low < high:
        middle = low + (high - low) // 2
        weights = tl.zeros([TILE, GROUP], tl.int64 if BY_MASS else tl.int32)
        last_within, first_beyond = tl.zeros([TILE, GROUP], tl.int32), tl.zeros([TILE, GROUP], tl.int32) + high
        for start in range(0, among[3], TILE):
            depths = _depths(among, start, scale, LISTED)
            bits = depths.to(tl.int32, bitcast=True)
            within = bits <= middle
            weights += tl.where(within, mass_of(depths) if BY_MASS else 1, 0)
            last_within = tl.maximum(last_within, tl.where(within, bits, 0))
            first_beyond = tl.minimum(first_beyond, tl.where(within, high, bits))
        if tl.sum(weights) >= target:
            high = tl.max(last_within)
        else:
            low = tl.min(first_beyond)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _list(peaks: tl.tensor, groups: tl.tensor, scale: tl.tuple, limit: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """List the groups that have a token within the limit, and return their number."""
    count = 0
    for start in range(0, groups, TILE * GROUP):
        group = start + tl.arange(0, TILE * GROUP)
        depths = depth_of(load_logits(peaks, group, groups), scale)
        wanted = ((depths <= limit) & (depths < INF)).to(tl.int32)
        tl.store(listed + count + tl.cumsum(wanted, 0) - 1, group, wanted != 0)
        count += tl.sum(wanted)
    tl.debug_barrier()  # other threads read the list
    return count


@triton.jit(do_not_specialize=["width"])
def limits_kernel(  # type: ignore[no-untyped-def]
    x, rows, summaries, group_peaks, lists, x_stride, width, PDL: tl.constexpr
):
    """One thread block for each row. Top-p alone is left to `pick_kernel`, unless the row wants its scores."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    _key, _slot, settings = settings_of(rows, row)
    summary, top_k, top_p = summaries + row * SUMMARY_SIZE, tl.load(settings + TOP_K), tl.load(settings + TOP_P)
    if needs_limit(settings) & (tl.load(summary + TOKEN) >= 0):
        groups = tl.cdiv(width, BLOCK) * (BLOCK // GROUP)
        peaks, listed, scale = group_peaks + row * groups, lists + row * groups, scale_of(settings, summary)
        k, limit = top_k.to(tl.int32), tl.full([], INF, tl.float32)
        if k > 0:
            limit = _bisect((peaks, groups, listed, groups // GROUP), scale, k, limit, False, False)
        among = x + row * x_stride, width, listed, _list(peaks, groups, scale, limit, listed)
        if k > 0:
            limit = _bisect(among, scale, k, limit, True, False)
        if top_p < 1:
            masses = tl.zeros([TILE, GROUP], tl.int64)
            for start in range(0, among[3], TILE):
                depths = _depths(among, start, scale, True)
                masses += tl.where(depths <= limit, mass_of(depths), 0)
            limit = _bisect(among, scale, nucleus_mass(tl.sum(masses), top_p), limit, True, True)
        tl.store(summary + LIMIT, tl.minimum(limit, tl.load(summary + LIMIT)))
