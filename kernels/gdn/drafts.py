"""GDN for decoding sequences that may have draft tokens, by the runs that `kernels.recurrent.runs` describes."""

import triton
import triton.language as tl

from loramux.kernels.gdn.rule import memory_share, rate_and_log_decay
from loramux.kernels.pdl import await_inputs
from loramux.kernels.recurrent.convolution import activate_head
from loramux.kernels.recurrent.runs import open_run, run_inputs


@triton.jit
def convolve_runs_kernel(
    reads: tl.tensor, writes: tl.tensor, first_rows: tl.tensor, replays: tl.tensor, behind: tl.tensor, y: tl.tensor,
    filters: tl.tensor, decay: tl.tensor, windows: tl.tensor, drafted: tl.tensor, mixed: tl.tensor, rates: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
    MOST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one head of a run, and alone touches that head's columns of `windows` and `drafted`."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    OUTPUTS: tl.constexpr = CHANNELS + HEADS * (WIDTH + 2)
    run = open_run(reads, writes, first_rows, replays, behind, MOST)
    head, tap = tl.program_id(1), tl.arange(0, BLOCK_TAPS)
    at, column, value_head = head * WIDTH, head * WIDTH + tl.arange(0, WIDTH)[None, :], head - 2 * KEY_HEADS
    sources = y + at, drafted + at, windows + at
    weights = tl.load(filters + tap[:, None] * CHANNELS + column, (tap < TAPS)[:, None], 0.0)
    await_inputs(PDL)
    for n in range(run.replayed + run.new):
        token = n - run.replayed
        x = run_inputs(run, *sources, token + tap - (TAPS - 1), tap < TAPS, OUTPUTS, CHANNELS, WIDTH, TAPS, MOST)
        head_of = activate_head(tl.sum(x.to(tl.float32) * weights, 0)[None, :], head, KEY_HEADS, WIDTH)
        tl.store(mixed + (run.own + token) * CHANNELS + column, head_of.to(mixed.dtype.element_ty))
        if value_head >= 0:
            rows = tl.where(token >= 0, y, drafted)
            row = tl.where(token >= 0, run.first + token, run.read * MOST + n)
            rate, log_decay = rate_and_log_decay(rows, decay, row, run.write >= 0, value_head, CHANNELS, HEADS, WIDTH)
            tl.store(rates + ((run.own + token) * HEADS + value_head) * 2, rate)
            tl.store(rates + ((run.own + token) * HEADS + value_head) * 2 + 1, log_decay)
    if run.write >= 0:
        slot, live = run.write.to(tl.int64), tap < TAPS - 1
        window = run_inputs(run, *sources, tap - (TAPS - 2), live, OUTPUTS, CHANNELS, WIDTH, TAPS, MOST)
        tl.debug_barrier()  # the slot may be the one that was read
        tl.store(windows + (slot * (TAPS - 1) + tap)[:, None] * CHANNELS + column, window, live[:, None])
        b_and_a = CHANNELS + HEADS * (WIDTH + tl.arange(0, 2)) + value_head
        for n in range(run.new - 1):
            inputs, kept = y + (run.first + 1 + n) * OUTPUTS, drafted + (slot * MOST + n) * OUTPUTS
            tl.store(kept + column, tl.load(inputs + column))
            tl.store(kept + b_and_a, tl.load(inputs + b_and_a), value_head >= 0)


@triton.jit
def advance_runs_kernel(
    reads: tl.tensor, writes: tl.tensor, first_rows: tl.tensor, replays: tl.tensor, behind: tl.tensor,
    mixed: tl.tensor, rates: tl.tensor, memories: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, MOST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """As `advance_kernel`, for each token of a run in turn."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    run, head = open_run(reads, writes, first_rows, replays, behind, MOST), tl.program_id(1)
    share = memory_share(memories, run.read, HEADS, WIDTH, BLOCK)
    memory = tl.load(share, run.read >= 0, 0.0, eviction_policy="evict_first")
    query = head // (HEADS // KEY_HEADS) * WIDTH + tl.arange(0, WIDTH)[None, :]
    value = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    for n in range(run.replayed + run.new):
        token = n - run.replayed
        inputs, own = mixed + (run.own + token) * CHANNELS, rates + ((run.own + token) * HEADS + head) * 2
        q, k = tl.load(inputs + query).to(tl.float32), tl.load(inputs + KEY_HEADS * WIDTH + query).to(tl.float32)
        v, rate = tl.load(inputs + 2 * KEY_HEADS * WIDTH + value).to(tl.float32), tl.load(own)
        memory *= tl.exp(tl.load(own + 1))
        memory += (rate * (v - tl.sum(memory * k, 1)))[:, None] * k
        if (token == 0) & (run.write >= 0):
            tl.store(memory_share(memories, run.write, HEADS, WIDTH, BLOCK), memory, eviction_policy="evict_first")
        if token >= 0:
            recalled = tl.sum(memory * q, 1).to(out.dtype.element_ty)
            tl.store(out + (run.first + token) * (HEADS * WIDTH) + value, recalled)
