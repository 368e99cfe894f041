"""GDN's gated delta rule, as `reference` states it: recurrent for decode, and chunked for prefill.

A prompt takes two kernels. The first does all that needs no memory, for every chunk at once. The second walks each
sequence's chunks in order, with its share of the memory in registers.
"""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.recurrent import plan

CHUNK = tl.constexpr(plan.CHUNK)
LEVELS = tl.constexpr(plan.CHUNK.bit_length() - 1)
LINEAR_SOFTPLUS = tl.constexpr(20.0)  # from here on, float32 cannot tell softplus from its argument


@triton.jit
def rate_and_log_decay(
    y: tl.tensor, decay: tl.tensor, row: tl.tensor, live: tl.tensor, head: tl.tensor,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Both are zero where not live, which leaves the memory as it is."""
    b = y + row * (CHANNELS + HEADS * (WIDTH + 2)) + CHANNELS + HEADS * WIDTH + head
    rate = tl.sigmoid(tl.load(b, live, 0.0).to(tl.float32))
    a = tl.load(b + HEADS, live, 0.0).to(tl.float32) + tl.load(decay + HEADS + head)
    softplus = tl.where(a < LINEAR_SOFTPLUS, tl.log(1 + tl.exp(tl.minimum(a, LINEAR_SOFTPLUS))), a)
    return tl.where(live, rate, 0.0), tl.where(live, tl.load(decay + head) * softplus, 0.0)


@triton.jit
def memory_share(
    memories: tl.tensor, slot: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[BLOCK, WIDTH] pointers. The grid is sequences, then heads, then shares of a head's values."""
    start = (slot.to(tl.int64) * HEADS + tl.program_id(1)) * (WIDTH * WIDTH) + tl.program_id(2) * (BLOCK * WIDTH)
    return memories + start + (tl.arange(0, BLOCK)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def advance_kernel(
    reads: tl.tensor, writes: tl.tensor, y: tl.tensor, mixed: tl.tensor, decay: tl.tensor, memories: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For decoding rows. It reads and writes each memory once, and starts reading while the convolution runs."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    row, head = tl.program_id(0), tl.program_id(1)
    read, write = tl.load(reads + row), tl.load(writes + row)
    memory = tl.load(memory_share(memories, read, HEADS, WIDTH, BLOCK), read >= 0, 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    query = mixed + row * CHANNELS + head // (HEADS // KEY_HEADS) * WIDTH + tl.arange(0, WIDTH)[None, :]
    value = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    q, k = tl.load(query).to(tl.float32), tl.load(query + KEY_HEADS * WIDTH).to(tl.float32)
    v = tl.load(mixed + row * CHANNELS + 2 * KEY_HEADS * WIDTH + value).to(tl.float32)
    rate, log_decay = rate_and_log_decay(y, decay, row, write >= 0, head, CHANNELS, HEADS, WIDTH)
    memory *= tl.exp(log_decay)
    memory += (rate * (v - tl.sum(memory * k, 1)))[:, None] * k
    written = memory_share(memories, write, HEADS, WIDTH, BLOCK)
    tl.store(written, memory, write >= 0, eviction_policy="evict_first")
    tl.store(out + row * HEADS * WIDTH + value, tl.sum(memory * q, 1).to(out.dtype.element_ty))


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of 1 + lower, from the inverses of its diagonal blocks, which double in size at each level.

    Every factor stays within ±1, so float16 holds it. The powers of a series would reach 1e17 on a repeated token.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks, joining = inverse.to(tl.float16), tl.where((i ^ j) >> level == 1, -lower, 0.0).to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, joining).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
def solve_kernel(
    chunks: tl.tensor, first_rows: tl.tensor, y: tl.tensor, mixed: tl.tensor, decay: tl.tensor,
    solved: tl.tensor, totals: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one head of a chunk.

    solved [tokens, heads, 2, CHUNK]: the weights of the chunk's errors in the token's correction, and then those of
    the chunk's corrections in its output. totals [tokens, heads] float32: its log decay since the chunk began.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    sequence, start = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
    head, place = tl.program_id(1), tl.arange(0, CHUNK)
    row = (tl.load(first_rows + sequence) + start + place).to(tl.int64)
    live = row < tl.load(first_rows + sequence + 1)
    await_inputs(PDL)
    query = mixed + row[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * WIDTH + tl.arange(0, WIDTH)[None, :]
    q, k = tl.load(query, live[:, None], 0.0), tl.load(query + KEY_HEADS * WIDTH, live[:, None], 0.0)
    rate, log_decay = rate_and_log_decay(y, decay, row, live, head, CHANNELS, HEADS, WIDTH)
    total = tl.cumsum(log_decay, 0)
    tl.store(totals + row * HEADS + head, total, live)
    between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0))
    out = solved + (row[:, None] * HEADS + head) * (2 * CHUNK) + place[None, :]
    scores = tl.where(place[:, None] >= place[None, :], tl.dot(q, k.T) * between, 0.0)
    tl.store(out + CHUNK, scores.to(q.dtype), live[:, None])
    lower = tl.where(place[:, None] > place[None, :], tl.dot(k, k.T) * between * rate[:, None], 0.0)
    tl.store(out, (_inverse(lower) * rate[None, :]).to(q.dtype), live[:, None])


@triton.jit(do_not_specialize=["decoding"])
def scan_kernel(
    decoding: tl.tensor, reads: tl.tensor, writes: tl.tensor, forks: tl.tensor, fork_tokens: tl.tensor,
    first_rows: tl.tensor, mixed: tl.tensor, solved: tl.tensor, totals: tl.tensor, memories: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Values run down each tile and tokens across it. So what one GEMM gives the next is always its left operand,
    which the tensor cores take from registers."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * WIDTH
    sequence, head, place = decoding + tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    read, write, fork = tl.load(reads + sequence), tl.load(writes + sequence), tl.load(forks + sequence)
    first, forked = tl.load(first_rows + sequence), tl.where(fork >= 0, tl.load(fork_tokens + sequence), -1)
    length = tl.load(first_rows + sequence + 1) - first
    memory = tl.load(memory_share(memories, read, HEADS, WIDTH, BLOCK), read >= 0, 0.0)
    query = place[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * WIDTH + tl.arange(0, WIDTH)[None, :]
    value = head * WIDTH + tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    weight = (place[:, None] * HEADS + head) * (2 * CHUNK) + place[None, :]
    await_inputs(PDL)
    for start in tl.range(0, length, CHUNK, num_stages=STAGES):
        if start == forked:
            tl.store(memory_share(memories, fork, HEADS, WIDTH, BLOCK), memory)
        row, live = (first + start).to(tl.int64), start + place < length
        inputs, weights = mixed + row * CHANNELS, solved + row * (HEADS * 2 * CHUNK)
        k = tl.load(inputs + KEY_HEADS * WIDTH + query, live[:, None], 0.0)
        v = tl.load(inputs + 2 * KEY_HEADS * WIDTH + (place[None, :] * CHANNELS + value), live[None, :], 0.0)
        total = tl.load(totals + row * HEADS + (place * HEADS + head), live, 0.0)
        whole = tl.load(totals + (row + tl.minimum(length - start, CHUNK) - 1) * HEADS + head)
        kept, before = tl.exp(total)[None, :], memory.to(k.dtype)
        errors = (v.to(tl.float32) - tl.dot(before, k.T) * kept).to(k.dtype)
        corrections = tl.dot(errors, tl.load(weights + weight, live[:, None], 0.0).T)
        found = tl.dot(before, tl.load(inputs + query, live[:, None], 0.0).T) * kept
        found = tl.dot(corrections.to(k.dtype), tl.load(weights + CHUNK + weight, live[:, None], 0.0).T, found)
        result = out + row * (HEADS * WIDTH) + (place[None, :] * (HEADS * WIDTH) + value)
        tl.store(result, found.to(k.dtype), live[None, :])
        memory = tl.dot((corrections * tl.exp(whole - total)[None, :]).to(k.dtype), k, memory * tl.exp(whole))
    tl.store(memory_share(memories, write, HEADS, WIDTH, BLOCK), memory, write >= 0)
