"""Mamba-2's short causal conv1d, with its bias and its SiLU."""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs


@triton.jit
def _inputs_at(
    token: tl.tensor, live: tl.tensor, rows: tl.tensor, window: tl.tensor, read: tl.tensor,
    OUTPUTS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, channels]. Tokens before the step's first are negative, and lie that far before `window`."""
    fresh = tl.load(rows + token * OUTPUTS, live & (token >= 0), 0.0)
    return tl.where(token >= 0, fresh, tl.load(window + token * CHANNELS, live & (token < 0) & (read >= 0), 0.0))


@triton.jit
def mamba_convolve_kernel(
    chunks: tl.tensor, reads: tl.tensor, writes: tl.tensor, forks: tl.tensor, fork_tokens: tl.tensor,
    first_rows: tl.tensor, y: tl.tensor, filters: tl.tensor, windows: tl.tensor, mixed: tl.tensor,
    INNER: tl.constexpr, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes some channels of a chunk, or without `chunks` of a decoding row.

    A sequence's first chunk is the only one that reads its window, and so it writes the next one.
    """
    KEPT: tl.constexpr = TAPS - 1
    sequence, start, length = tl.program_id(0), 0, 1
    if chunks is not None:
        start, sequence = tl.load(chunks + 2 * sequence + 1), tl.load(chunks + 2 * sequence)
        length = tl.load(first_rows + sequence + 1) - tl.load(first_rows + sequence)
    first, read = tl.load(first_rows + sequence).to(tl.int64), tl.load(reads + sequence).to(tl.int64)
    channel, token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], start + tl.arange(0, ROWS)[:, None]
    rows, window = y + first * OUTPUTS + INNER + channel, windows + (read + 1) * (KEPT * CHANNELS) + channel
    inside = channel < CHANNELS
    x = tl.zeros([ROWS, BLOCK], tl.float32) + tl.load(filters + TAPS * CHANNELS + channel, inside, 0.0)
    await_inputs(PDL)
    for tap in tl.static_range(TAPS):
        earlier = _inputs_at(token + (tap - KEPT), inside & (token < length), rows, window, read, OUTPUTS, CHANNELS)
        x += earlier.to(tl.float32) * tl.load(filters + tap * CHANNELS + channel, inside, 0.0)
    x *= tl.sigmoid(x)
    tl.store(mixed + (first + token) * CHANNELS + channel, x.to(mixed.dtype.element_ty), inside & (token < length))
    if start == 0:
        place = tl.arange(0, BLOCK_TAPS)[:, None]
        live, into = inside & (place < KEPT), windows + place * CHANNELS + channel
        if chunks is not None:
            fork, forked = tl.load(forks + sequence).to(tl.int64), tl.load(fork_tokens + sequence)
            midway = _inputs_at(forked - KEPT + place, live & (fork >= 0), rows, window, read, OUTPUTS, CHANNELS)
            tl.store(into + fork * (KEPT * CHANNELS), midway, live & (fork >= 0))
        write = tl.load(writes + sequence).to(tl.int64)
        last = _inputs_at(length - KEPT + place, live, rows, window, read, OUTPUTS, CHANNELS)
        tl.debug_barrier()  # the slot may be the one that was read
        tl.store(into + write * (KEPT * CHANNELS), last, live & (write >= 0))
