"""The short causal conv1d and the SiLU that come before the recurrence, in GDN and in Mamba-2."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.recurrent import reference
from loramux.kernels.recurrent.plan import CHUNK, RecurrentPlan

LEAST_SQUARE = tl.constexpr(reference.LEAST_SQUARE)
WARP_CHANNELS = 128  # of a decoding row, for each warp


def convolve(
    plan: RecurrentPlan, prompts: bool, y: Tensor, filters: Tensor, bias: Tensor | None, windows: Tensor, mixed: Tensor,
    width: int, key_heads: int = 0,
) -> None:  # fmt: skip
    """Fill the prompts' rows of mixed [tokens, channels], or else the decoding ones, from y's first columns.

    A thread block takes one head of `width` channels. Twice `key_heads` of them are GDN's queries and keys, and come
    out L2-normalized.
    """
    chunks, (taps, channels) = plan.chunks if prompts else None, filters.shape
    rows, warps = (CHUNK, 8) if prompts else (1, max(width // WARP_CHANNELS, 1))
    convolve_kernel[plan.decoding if chunks is None else len(chunks), channels // width](
        chunks, *plan.slots, y, filters, bias, windows, mixed,
        OUTPUTS=y.stride(0), CHANNELS=channels, KEY_HEADS=key_heads, WIDTH=width, TAPS=taps,
        BLOCK_TAPS=triton.next_power_of_2(taps - 1), ROWS=rows, num_warps=warps, **pdl_options(y.device),
    )  # fmt: skip


class Inputs(NamedTuple):
    """Pointers to one head's columns of a sequence's inputs."""

    rows: tl.tensor  # of its first token in this step
    window: tl.tensor  # of its first token too, were the window to go on
    has_window: tl.tensor


@triton.jit
def _load(
    inputs: Inputs, token: tl.tensor, live: tl.tensor, OUTPUTS: tl.constexpr, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, WIDTH]. Tokens before the step's first are negative."""
    start = tl.where(token >= 0, inputs.rows + token * OUTPUTS, inputs.window + token * CHANNELS)
    known = live & ((token >= 0) | inputs.has_window)
    return tl.load(start[:, None] + tl.arange(0, WIDTH)[None, :], known[:, None], 0.0)


@triton.jit
def _keep_window(
    inputs: Inputs, end: tl.tensor, windows: tl.tensor, slot: tl.tensor,
    OUTPUTS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.arange(0, BLOCK_TAPS)
    live = (place < TAPS - 1) & (slot >= 0)
    kept = _load(inputs, end - (TAPS - 1) + place, live, OUTPUTS, CHANNELS, WIDTH)
    tl.debug_barrier()  # the slot may be the one that was read
    start = windows + (slot.to(tl.int64) * (TAPS - 1) + place) * CHANNELS
    tl.store(start[:, None] + tl.arange(0, WIDTH)[None, :], kept, live[:, None])


@triton.jit
def activate_head(x: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """x [tokens, WIDTH] is convolved already."""
    x *= tl.sigmoid(x)
    if KEY_HEADS > 0 and head < 2 * KEY_HEADS:
        x *= tl.rsqrt((tl.sum(x * x, 1)[:, None] + LEAST_SQUARE) * tl.where(head < KEY_HEADS, WIDTH, 1))
    return x


@triton.jit
def convolve_kernel(
    chunks: tl.tensor, reads: tl.tensor, writes: tl.tensor, forks: tl.tensor, fork_tokens: tl.tensor,
    first_rows: tl.tensor, y: tl.tensor, filters: tl.tensor, bias: tl.tensor, windows: tl.tensor, mixed: tl.tensor,
    OUTPUTS: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one head of a chunk, or without `chunks` of a decoding row.

    Only a sequence's first chunk reads its window, so that one writes the new window too.
    """
    head = tl.program_id(1)
    if chunks is None:
        sequence = tl.program_id(0)
        first, start, length = sequence, 0, 1
    else:
        sequence, start = tl.load(chunks + 2 * tl.program_id(0)), tl.load(chunks + 2 * tl.program_id(0) + 1)
        first = tl.load(first_rows + sequence)
        length = tl.load(first_rows + sequence + 1) - first
    read, write, first = tl.load(reads + sequence), tl.load(writes + sequence), first.to(tl.int64)
    windows += head * WIDTH
    window = windows + (read.to(tl.int64) + 1) * ((TAPS - 1) * CHANNELS)
    inputs = Inputs(y + first * OUTPUTS + head * WIDTH, window, read >= 0)
    token, column = start + tl.arange(0, ROWS), head * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.zeros([ROWS, WIDTH], tl.float32)
    if bias is not None:
        x += tl.load(bias + column)
    await_inputs(PDL)

    for tap in tl.static_range(TAPS):
        earlier = _load(inputs, token + (tap - (TAPS - 1)), token < length, OUTPUTS, CHANNELS, WIDTH)
        x += earlier.to(tl.float32) * tl.load(filters + tap * CHANNELS + column)
    x = activate_head(x, head, KEY_HEADS, WIDTH)
    out = mixed + (first + token[:, None]) * CHANNELS + column
    tl.store(out, x.to(mixed.dtype.element_ty), token[:, None] < length)

    if start == 0:
        if chunks is not None:
            fork, forked = tl.load(forks + sequence), tl.load(fork_tokens + sequence)
            _keep_window(inputs, forked, windows, fork, OUTPUTS, CHANNELS, WIDTH, TAPS, BLOCK_TAPS)
        _keep_window(inputs, length, windows, write, OUTPUTS, CHANNELS, WIDTH, TAPS, BLOCK_TAPS)
