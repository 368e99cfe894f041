"""Mamba-2's selective scan, as `reference` states it: recurrent for decode, and in chunks for prefill.

The grid of both kernels is sequences, then heads, then shares of a head's width. A share of the memory stays in
registers from a sequence's first token to its last.
"""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.recurrent import plan

CHUNK = tl.constexpr(plan.CHUNK)


@triton.jit
def time_step(raw: tl.tensor, dynamics: tl.tensor, least: float, most: float, HEADS: tl.constexpr) -> tl.tensor:
    """Trained steps go down to 1e-4 and below, where log(1 + e) would keep few digits of e."""
    x = raw.to(tl.float32) + tl.load(dynamics + HEADS + tl.program_id(1))
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.minimum(tl.maximum(softplus, least), most)


@triton.jit
def gated(found: tl.tensor, x: tl.tensor, z: tl.tensor, dynamics: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    gate = z.to(tl.float32)
    skipped = x.to(tl.float32) * tl.load(dynamics + 2 * HEADS + tl.program_id(1))
    return ((found + skipped) * gate * tl.sigmoid(gate)).to(z.dtype)


@triton.jit
def advance(
    memory: tl.tensor, convolved: tl.tensor, column: tl.tensor, step: tl.tensor, dynamics: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The memory after the token whose x, B and C lie at `convolved`, then M·C, and x."""
    STATE: tl.constexpr = memory.shape[1]
    head = tl.program_id(1)
    group = convolved + HEADS * WIDTH + head // (HEADS // GROUPS) * STATE + tl.arange(0, STATE)[None, :]
    x, b, c = tl.load(convolved + column), tl.load(group), tl.load(group + GROUPS * STATE)
    memory = memory * tl.exp(step * tl.load(dynamics + head)) + (step * x.to(tl.float32))[:, None] * b.to(tl.float32)
    return memory, tl.sum(memory * c.to(tl.float32), 1), x


@triton.jit
def mamba_advance_kernel(
    reads: tl.tensor, writes: tl.tensor, y: tl.tensor, mixed: tl.tensor, dynamics: tl.tensor, memories: tl.tensor,
    out: tl.tensor, least: float, most: float, HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    STATE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For decoding rows. It reads and writes each memory once, and starts reading while the convolution runs."""
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * STATE
    row, head, entry = tl.program_id(0), tl.program_id(1), tl.arange(0, STATE)[None, :]
    read, write = tl.load(reads + row).to(tl.int64), tl.load(writes + row).to(tl.int64)
    column = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    share = memories + column[:, None] * STATE + entry
    memory = tl.load(share + read * (INNER * STATE), read >= 0, 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    projected, convolved = y + row * (INNER + CHANNELS + HEADS), mixed + row * CHANNELS
    step = time_step(tl.load(projected + INNER + CHANNELS + head), dynamics, least, most, HEADS)
    memory, found, x = advance(memory, convolved, column, step, dynamics, HEADS, WIDTH, GROUPS)
    tl.store(share + write * (INNER * STATE), memory, write >= 0, eviction_policy="evict_first")
    tl.store(out + row * INNER + column, gated(found, x, tl.load(projected + column), dynamics, HEADS))


@triton.jit(do_not_specialize=["decoding"])
def mamba_scan_kernel(
    decoding: tl.tensor, reads: tl.tensor, writes: tl.tensor, forks: tl.tensor, fork_tokens: tl.tensor,
    first_rows: tl.tensor, y: tl.tensor, mixed: tl.tensor, dynamics: tl.tensor, memories: tl.tensor, out: tl.tensor,
    least: float, most: float, HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, STATE: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For prompts. A head's columns run down each tile and tokens across it, so the memory is a GEMM's left operand."""
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * STATE
    OUTPUTS: tl.constexpr = INNER + CHANNELS + HEADS
    sequence, head = decoding + tl.program_id(0), tl.program_id(1)
    place, entry = tl.arange(0, CHUNK), tl.arange(0, STATE)[None, :]
    column = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    read, fork = tl.load(reads + sequence).to(tl.int64), tl.load(forks + sequence).to(tl.int64)
    first, forked = tl.load(first_rows + sequence), tl.where(fork >= 0, tl.load(fork_tokens + sequence), -1)
    length, rate = tl.load(first_rows + sequence + 1) - first, tl.load(dynamics + head)
    share = column * STATE + entry
    group = place[:, None] * CHANNELS + INNER + head // (HEADS // GROUPS) * STATE + entry
    memory = tl.load(memories + read * (INNER * STATE) + share, read >= 0, 0.0)
    await_inputs(PDL)
    for start in tl.range(0, length, CHUNK, num_stages=STAGES):
        if start == forked:
            tl.store(memories + fork * (INNER * STATE) + share, memory)
        row, live = (first + start).to(tl.int64), start + place < length
        projected, convolved = y + row * OUTPUTS, mixed + row * CHANNELS
        raw = tl.load(projected + (place * OUTPUTS + INNER + CHANNELS + head), live, 0.0)
        step = tl.where(live, time_step(raw, dynamics, least, most, HEADS), 0.0)
        total, whole = tl.cumsum(step * rate, 0), tl.sum(step * rate)
        x = tl.load(convolved + (place[None, :] * CHANNELS + column), live[None, :], 0.0)
        b = tl.load(convolved + group, live[:, None], 0.0)
        c = tl.load(convolved + GROUPS * STATE + group, live[:, None], 0.0)
        between = tl.exp(tl.minimum(total[None, :] - total[:, None], 0.0)) * step[:, None]  # [writer, reader]
        scores = tl.where(place[:, None] <= place[None, :], tl.dot(b, c.T) * between, 0.0)
        found = tl.dot(x, scores.to(x.dtype), tl.dot(memory.to(x.dtype), c.T) * tl.exp(total)[None, :])
        z = tl.load(projected + (place[None, :] * OUTPUTS + column), live[None, :], 0.0)
        result = out + row * INNER + (place[None, :] * INNER + column)
        tl.store(result, gated(found, x, z, dynamics, HEADS), live[None, :])
        written = x.to(tl.float32) * (step * tl.exp(tl.minimum(whole - total, 0.0)))[None, :]
        memory = tl.dot(written.to(x.dtype), b, memory * tl.exp(whole))
    write = tl.load(writes + sequence).to(tl.int64)
    tl.store(memories + write * (INNER * STATE) + share, memory, write >= 0)
