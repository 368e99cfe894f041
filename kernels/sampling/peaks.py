"""The first pass over logits: each row's peak, which is a greedy row's token, and the normalizers of its logprobs.

Each thread block takes one block of a row, and the last of them to finish joins their results.
"""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.sampling.layout import (
    BLOCK,
    BLOCK_MASS,
    BLOCK_PEAK,
    BLOCK_RAW_PEAK,
    BLOCK_TOKEN,
    GROUP,
    INF,
    LARGEST,
    LIMIT,
    LOG_MIN_P,
    LOG_TOTAL,
    MOST_BLOCKS,
    PARTIAL_SIZE,
    PEAK,
    PEAK_MASS,
    RAW_PEAK,
    SUMMARY_SIZE,
    TOKEN,
    WANTS_LOGPROB,
    first_largest,
    load_logits,
    mass_of,
    needs_limit,
    settings_of,
    store_token,
)


@triton.jit
def _is_last(semaphore: tl.tensor) -> tl.tensor:
    """Whether all the row's thread blocks have now stored their results. The last one leaves the semaphore zero."""
    tl.debug_barrier()  # the whole block has stored before one thread says so
    last = tl.atomic_add(semaphore, 1) == tl.num_programs(0) - 1
    tl.store(semaphore, 0, last)
    return last


@triton.jit
def _of_each_block(partials: tl.tensor, other: tl.constexpr) -> tl.tensor:
    blocks = tl.arange(0, MOST_BLOCKS)
    return tl.load(partials + blocks * PARTIAL_SIZE, blocks < tl.num_programs(0), other, cache_modifier=".cg")


@triton.jit
def _store_mass(logits: tl.tensor, partial: tl.tensor) -> None:
    """A block's mass, against its own peak. A NaN counts as +inf."""
    peak = tl.max(tl.where(logits == logits, logits, INF))
    mass = tl.sum(mass_of(tl.where(tl.abs(peak) < INF, peak - logits, INF)))
    tl.store(partial + BLOCK_RAW_PEAK, peak)
    tl.store(partial + BLOCK_MASS, mass.to(tl.float32))


@triton.jit
def _join_masses(partials: tl.tensor, summary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peaks = _of_each_block(partials + BLOCK_RAW_PEAK, -INF)
    peak = tl.max(peaks)
    finite = tl.abs(peak) < INF
    masses = _of_each_block(partials + BLOCK_MASS, 0.0) * tl.exp(tl.where(finite, peaks - peak, -INF))
    log_total = tl.where(finite, tl.log(tl.sum(masses.to(tl.int64)).to(tl.float32) * (1 / PEAK_MASS)), float("nan"))
    tl.store(summary + RAW_PEAK, peak)
    tl.store(summary + LOG_TOTAL, log_total)
    return peak, log_total


@triton.jit(do_not_specialize=["width"])
def peaks_kernel(  # type: ignore[no-untyped-def]
    x, logits, rows, partials, summaries, group_peaks, semaphores, drawn, last_tokens,
    x_stride, logits_stride, width, PDL: tl.constexpr,
):  # fmt: skip
    """A row that samples gets its greedy token too, until `pick_kernel` replaces that."""
    await_inputs(PDL)
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    values = load_logits(x + row * x_stride, columns, width)
    _, slot, settings = settings_of(rows, row)
    wants_logprob, wants_groups = tl.load(settings + WANTS_LOGPROB) != 0, needs_limit(settings)
    logits += row * logits_stride
    partials += row * tl.num_programs(0) * PARTIAL_SIZE
    partial = partials + block * PARTIAL_SIZE

    values = tl.where(values == values, tl.minimum(values, LARGEST), INF)  # so a peak of +inf means a NaN
    block_peak, block_token = first_largest(values, columns)
    tl.store(partial + BLOCK_PEAK, block_peak)
    tl.store(partial + BLOCK_TOKEN, block_token.to(tl.float32))
    if wants_groups:
        groups = (row * tl.num_programs(0) + block) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        tl.store(group_peaks + groups, tl.max(tl.reshape(values, [BLOCK // GROUP, GROUP]), 1))
    if wants_logprob:
        _store_mass(load_logits(logits, columns, width), partial)

    if _is_last(semaphores + row):
        summary = summaries + row * SUMMARY_SIZE
        tokens = _of_each_block(partials + BLOCK_TOKEN, 0.0).to(tl.int32)
        peak, token = first_largest(_of_each_block(partials + BLOCK_PEAK, -INF), tokens)
        raw_peak, log_total = 0.0, 0.0
        if wants_logprob:
            raw_peak, log_total = _join_masses(partials, summary)
        tl.store(summary + PEAK, peak)
        tl.store(summary + LIMIT, tl.abs(tl.load(settings + LOG_MIN_P)))
        tl.store(summary + TOKEN, tl.where(tl.abs(peak) < INF, token, -1).to(tl.float32))
        store_token(token, logits, (raw_peak, log_total), settings, summary, drawn + row, last_tokens + slot)


@triton.jit(do_not_specialize=["width"])
def normalizers_kernel(logits, partials, summaries, semaphores, stride, width):  # type: ignore[no-untyped-def]
    """The same sums as above, so a token has one logprob whether it is sampled or scored in a prompt."""
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    partials += row * tl.num_programs(0) * PARTIAL_SIZE
    values = load_logits(logits + row * stride, block * BLOCK + tl.arange(0, BLOCK), width)
    _store_mass(values, partials + block * PARTIAL_SIZE)
    if _is_last(semaphores + row):
        _join_masses(partials, summaries + row * SUMMARY_SIZE)
