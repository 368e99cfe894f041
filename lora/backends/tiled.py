"""The Triton backend: plans each step for one of two kinds of joints.

A step of long prompts is bound by its activations' bytes, so its kernels are fused and read those once. Any other is
bound by latency or by the adapters' bytes, which the base product can hide. The two round differently, so an ordered
backend always overlaps.
"""

import torch
from torch import Tensor

from loramux.base_model.joints import Joints
from loramux.kernels import table, tiles
from loramux.kernels.fused import work
from loramux.kernels.fused.items import Workspace
from loramux.kernels.low_rank import Plan
from loramux.kernels.tuning import Tiling, adapter_tables, tiling_for
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.fused import FusedJoints
from loramux.lora.backends.overlapped import OverlappedJoints

FEWEST_SLOTS, FEWEST_ROWS = 32, 16  # of any tiling
FUSED_PADDING = 1.5  # a fused tile costs the same however few rows it has


class TiledBackend:
    capturable = True

    def __init__(self, arena: Tensor, capacity: Capacity, ordered: bool = False, silu: bool = True) -> None:
        self._arena = arena
        self._silu = silu
        self._ordered = ordered
        rank = capacity.rank + table.RANK_STEP
        listed = (capacity.tokens // FEWEST_ROWS + capacity.runs) * -(-rank // FEWEST_SLOTS)
        size = tiles.HEADER + 2 * (capacity.tokens + 3) + listed * tiles.tile_fields(2 * FEWEST_SLOTS)
        self._staged = torch.zeros(
            max(size, work.MOST_ITEMS * work.ITEM_FIELDS), dtype=torch.int32, pin_memory=arena.is_cuda
        )
        self._plan = torch.zeros_like(self._staged, device=arena.device)
        self._scratch = arena.new_empty(capacity.tokens * table.MAX_SLICES * rank, dtype=torch.int64)
        self._stats = arena.new_zeros(capacity.tokens, 2, work.MAX_PARTS, dtype=torch.float32)
        self._streams = {n: torch.cuda.Stream(priority=n) for n in (0, -1)} if arena.is_cuda else {}

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> Joints:
        fused = adapter_tables()[-1]
        tiled_rows = sum(-(-(run.end - run.start) // fused.tile_rows) for run in runs) * fused.tile_rows
        if not (captured or self._ordered) and tiled_rows <= FUSED_PADDING * tokens:
            return self.fused(runs, fused)
        return self.overlapped(runs, tokens, tiling_for(tokens, self._ordered))

    def overlapped(self, runs: list[Rows], tokens: int, tiling: Tiling) -> Joints:
        rows = -(-tokens // 4) * 4  # Triton specializes on 16-byte alignment
        plan = self._send(tiles.plan_tiles(_listed(runs), rows, tiling, self._staged.numpy()))
        where = Plan(plan, self._plan[tiles.HEADER + 2 * rows :], self._arena, self._scratch)
        marks = self._plan[tiles.HEADER + rows :] if tiling.tall_rows and self._silu else None
        return OverlappedJoints(where, tiling, self._streams.get(tiling.priority), marks)

    def fused(self, runs: list[Rows], tiling: Tiling) -> Joints:
        scratch = self._scratch.view(torch.float32)
        items = self._send(
            work.plan_work(_listed(runs), tiling.tile_rows, tiling.items, len(scratch), self._staged.numpy())
        )
        return FusedJoints(Workspace(items.view(-1, work.ITEM_FIELDS), self._arena, scratch, self._stats), tiling)

    def _send(self, length: int) -> Tensor:
        return self._plan[:length].copy_(self._staged[:length], non_blocking=True)


def _listed(runs: list[Rows]) -> list[tiles.Run]:
    return [
        tiles.Run(end - start, resident.offset, resident.layout.rank, resident.layout.width)
        if resident
        else tiles.Run(end - start, -1, 0, 0)
        for start, end, resident in runs
    ]
