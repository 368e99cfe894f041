"""Decode tiles for a kernel with its own grid (the MoE router, MLA), which finds its rows' adapters as it runs.

Each run of rows with a pair at the linear layer gets as many slots as the largest of their ranks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from loramux.kernels.lora.epilogue import HEADER
from loramux.kernels.lora.lookup import RANK, SCALE, SLICES, A, B, locate, read_field


class AdapterRuns(NamedTuple):
    adapter: tl.tensor  # [rows]
    run: tl.tensor  # [rows], or -1 where there is no pair
    most: tl.tensor  # slots to a run
    slots: tl.tensor


@triton.jit
def open_runs(
    header: tl.tensor, arena: tl.tensor, linear: tl.tensor, row: tl.tensor, tokens: tl.tensor, STEP: tl.constexpr
) -> AdapterRuns:
    """For a block's consecutive rows. Each run's slots start at a multiple of STEP."""
    adapter = tl.load(header + HEADER + row, row < tokens, -1)
    before = tl.load(header + HEADER + row - 1, (row < tokens) & (row % row.shape[0] > 0), -1)
    rank = read_field(arena, adapter, linear, SLICES + RANK)
    starts, most = ((rank > 0) & (adapter != before)).to(tl.int32), tl.cdiv(tl.max(rank), STEP) * STEP
    return AdapterRuns(adapter, tl.where(rank > 0, tl.cumsum(starts, 0) - 1, -1), most, tl.sum(starts) * most)


class GatheredSlots(NamedTuple):
    """Each is [slots], but for `member`."""

    member: tl.tensor  # [rows, slots]
    used: tl.tensor
    scale: tl.tensor
    a: tl.tensor  # pointers to the slots' rows
    b: tl.tensor


@triton.jit
def gather(
    runs: AdapterRuns, arena: tl.tensor, linear: tl.tensor, slot: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DTYPE: tl.constexpr,
) -> GatheredSlots:  # fmt: skip
    member, place = runs.run[:, None] == (slot // runs.most)[None, :], slot % runs.most
    owner = tl.max(tl.where(member, runs.adapter[:, None], -1), 0)
    return GatheredSlots(
        member,
        place < read_field(arena, owner, linear, SLICES + RANK),
        read_field(arena, owner, linear, SLICES + SCALE).to(tl.float32, bitcast=True),
        locate(arena, owner, read_field(arena, owner, linear, A), DTYPE) + place * INPUTS,
        locate(arena, owner, read_field(arena, owner, linear, SLICES + B), DTYPE) + place * OUTPUTS,
    )
