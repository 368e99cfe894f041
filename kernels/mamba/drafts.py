"""Mamba-2 for decoding sequences that may have draft tokens, by the runs that `kernels.recurrent.runs` describes."""

import triton
import triton.language as tl

from loramux.kernels.mamba.scan import advance, gated, time_step
from loramux.kernels.pdl import await_inputs
from loramux.kernels.recurrent.runs import open_run, run_inputs


@triton.jit
def mamba_convolve_runs_kernel(
    reads: tl.tensor, writes: tl.tensor, first_rows: tl.tensor, replays: tl.tensor, behind: tl.tensor, y: tl.tensor,
    filters: tl.tensor, windows: tl.tensor, drafted: tl.tensor, mixed: tl.tensor, steps: tl.tensor,
    INNER: tl.constexpr, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_HEADS: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes some channels of a run. The first also gathers its tokens' raw time steps into `steps`."""
    HEADS: tl.constexpr = OUTPUTS - INNER - CHANNELS
    run, start = open_run(reads, writes, first_rows, replays, behind, MOST), tl.program_id(1) * BLOCK
    tap, channel, head = tl.arange(0, BLOCK_TAPS), start + tl.arange(0, BLOCK), tl.arange(0, BLOCK_HEADS)
    weights = tl.load(filters + tap[:, None] * CHANNELS + channel[None, :], tap[:, None] < TAPS, 0.0)
    bias, gathers = tl.load(filters + TAPS * CHANNELS + channel), (head < HEADS) & (start == 0)
    rows, kept, window = y + INNER + start, drafted + INNER + start, windows + start
    await_inputs(PDL)
    for n in range(run.replayed + run.new):
        token = n - run.replayed
        earlier = token - (TAPS - 1) + tap
        seen = run_inputs(run, rows, kept, window, earlier, tap < TAPS, OUTPUTS, CHANNELS, BLOCK, TAPS, MOST)
        x = tl.sum(seen.to(tl.float32) * weights, 0) + bias
        tl.store(mixed + (run.own + token) * CHANNELS + channel, (x * tl.sigmoid(x)).to(mixed.dtype.element_ty))
        fresh = tl.load(y + (run.first + token) * OUTPUTS + INNER + CHANNELS + head, gathers & (token >= 0), 0.0)
        replayed = drafted + (run.read.to(tl.int64) * MOST + n) * OUTPUTS + INNER + CHANNELS + head
        raw = tl.where(token >= 0, fresh, tl.load(replayed, gathers & (token < 0) & (run.read >= 0), 0.0))
        tl.store(steps + (run.own + token) * HEADS + head, raw, gathers)
    if run.write >= 0:
        slot, live = run.write.to(tl.int64), tap < TAPS - 1
        last = run_inputs(run, rows, kept, window, tap - (TAPS - 2), live, OUTPUTS, CHANNELS, BLOCK, TAPS, MOST)
        tl.debug_barrier()  # the slot may be the one that was read
        tl.store(windows + (slot * (TAPS - 1) + tap)[:, None] * CHANNELS + channel[None, :], last, live[:, None])
        for n in range(run.new - 1):
            source, target = y + (run.first + 1 + n) * OUTPUTS + INNER, drafted + (slot * MOST + n) * OUTPUTS + INNER
            tl.store(target + channel, tl.load(source + channel))
            tl.store(target + CHANNELS + head, tl.load(source + CHANNELS + head, gathers), gathers)


@triton.jit
def mamba_advance_runs_kernel(
    reads: tl.tensor, writes: tl.tensor, first_rows: tl.tensor, replays: tl.tensor, behind: tl.tensor,
    steps: tl.tensor, y: tl.tensor, mixed: tl.tensor, dynamics: tl.tensor, memories: tl.tensor, out: tl.tensor,
    least: float, most: float, HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    BLOCK: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """As `mamba_advance_kernel`, for each token of a run in turn."""
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * STATE
    run, head = open_run(reads, writes, first_rows, replays, behind, MOST), tl.program_id(1)
    column = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    share = memories + column[:, None] * STATE + tl.arange(0, STATE)[None, :]
    memory = tl.load(share + run.read.to(tl.int64) * (INNER * STATE), run.read >= 0, 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    for n in range(run.replayed + run.new):
        token = n - run.replayed
        step = time_step(tl.load(steps + (run.own + token) * HEADS + head), dynamics, least, most, HEADS)
        convolved = mixed + (run.own + token) * CHANNELS
        memory, found, x = advance(memory, convolved, column, step, dynamics, HEADS, WIDTH, GROUPS)
        if (token == 0) & (run.write >= 0):
            tl.store(share + run.write.to(tl.int64) * (INNER * STATE), memory, eviction_policy="evict_first")
        if token >= 0:
            z = tl.load(y + (run.first + token) * (INNER + CHANNELS + HEADS) + column)
            tl.store(out + (run.first + token) * INNER + column, gated(found, x, z, dynamics, HEADS))
