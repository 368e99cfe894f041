"""Draft tokens in a recurrent layer. A wrong one never reaches the state, so nothing is undone.

The state is stored after a sequence's own token. Its draft tokens go on from there in registers, and their inputs are
kept beside the state. The next step first takes in those that proved right. So a state is still read and written once
a step. A sequence's *run* is those replayed tokens, its own token, which is number 0, and its draft tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Run(NamedTuple):
    read: tl.tensor  # slots
    write: tl.tensor
    first: tl.tensor  # the row of token 0
    own: tl.tensor  # its row in `mixed`, where there is room before it for any replayed tokens
    replayed: tl.tensor
    new: tl.tensor  # 0 for a thread block past the last sequence


@triton.jit
def open_run(
    reads: tl.tensor, writes: tl.tensor, first_rows: tl.tensor, replays: tl.tensor, behind: tl.tensor,
    MOST: tl.constexpr,
) -> Run:  # fmt: skip
    sequence = tl.program_id(0)
    first = tl.load(first_rows + sequence)
    replayed = tl.maximum(tl.load(replays + sequence) - tl.load(behind + sequence), 0)
    return Run(
        tl.load(reads + sequence), tl.load(writes + sequence), first.to(tl.int64),
        (first + (sequence + 1) * MOST).to(tl.int64), replayed, tl.load(first_rows + sequence + 1) - first,
    )  # fmt: skip


@triton.jit
def run_inputs(
    run: Run, y: tl.tensor, drafted: tl.tensor, windows: tl.tensor, token: tl.tensor, live: tl.tensor,
    OUTPUTS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, MOST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, WIDTH]: from this step's rows, or else from the last one's drafts, or else from the window."""
    slot, since = run.read.to(tl.int64), token + run.replayed
    kept = tl.where(
        since >= 0, drafted + (slot * MOST + since) * OUTPUTS, windows + ((slot + 1) * (TAPS - 1) + since) * CHANNELS
    )
    start, known = tl.where(token >= 0, y + (run.first + token) * OUTPUTS, kept), live & ((token >= 0) | (slot >= 0))
    return tl.load(start[:, None] + tl.arange(0, WIDTH)[None, :], known[:, None], 0.0)
