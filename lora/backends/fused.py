"""The Triton backend. Each joint is an expand and a shrink, which also do the base's work at that place."""

import torch
from torch import Tensor

from loramux.base_model.joints import Joints
from loramux.base_model.projection import Projection
from loramux.kernels import table, work
from loramux.kernels.expand import expand_activate, expand_add, expand_rotate
from loramux.kernels.items import Workspace
from loramux.kernels.operands import Input, Placement
from loramux.kernels.rows import new_input
from loramux.kernels.select import Kernels
from loramux.kernels.shrink import shrink
from loramux.kernels.tuning import Tiling, tiling_for
from loramux.lora.backends.backend import Capacity, Rows

MOST_ITEMS = 8192  # that a tiling may aim at


class FusedJoints:
    def __init__(self, kernels: Kernels, space: Workspace, tiling: Tiling) -> None:
        self._kernels = kernels
        self._space = space
        self._launches = tiling.launches

    def _shrink(self, following: Projection, x: Tensor, out: Input | None, launch: str) -> None:
        site = following.site
        shrink(self._space, site.index, len(site.slices), x, following.norm, out, self._launches[launch])

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        assert following.norm
        site = done.site.index if done else -1
        expand_add(self._space, site, y, hidden, following.site.index, following.norm.weight, self._launches["add"])
        out = new_input(hidden, hidden.shape[1], following.fp8)
        self._shrink(following, hidden, out, "shrink_qkv" if len(following.site.slices) == 3 else "shrink_gate_up")
        return out

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        # The stats are not read, so any row will do as the weight of the next norm.
        expand_add(self._space, done.site.index, y, hidden, -1, y, self._launches["add"])

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        expand_rotate(self._space, done.site.index, y, to, self._launches["rotate"])

    def feed(self, x: Tensor, following: Projection) -> Input:
        out = self._kernels.quantize(x) if following.fp8 else Input(x)
        self._shrink(following, x, None, "shrink_out")
        return out

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        x = expand_activate(self._space, done.site.index, y, self._launches["activate"])
        out = new_input(x, x.shape[1], fp8=True) if following.fp8 else None
        self._shrink(following, x, out, "shrink_down")
        return out or Input(x)


class FusedBackend:
    capturable = True

    def __init__(self, kernels: Kernels, arena: Tensor, capacity: Capacity) -> None:
        self._kernels = kernels
        self._capacity = capacity
        items = max(capacity.tokens, MOST_ITEMS)
        widest = table.MAX_SLICES * (capacity.rank + table.RANK_STEP)
        self._staged = torch.zeros(items, work.ITEM_FIELDS, dtype=torch.int32, pin_memory=arena.is_cuda)
        self._space = Workspace(
            work=torch.zeros_like(self._staged, device=arena.device),
            arena=arena,
            scratch=arena.new_empty(2 * capacity.tokens * widest, dtype=torch.float32),
            stats=arena.new_zeros(capacity.tokens, 2, work.MAX_PARTS, dtype=torch.float32),
        )

    def _grid(self, tiling: Tiling, tokens: int) -> int:
        wanted = min(tiling.items, tokens * work.MAX_PARTS)
        return max(wanted, work.most_tiles(tokens, self._capacity.runs, tiling.tile_rows))

    def prepare(self, runs: list[Rows], tokens: int) -> Joints:
        tiling = tiling_for(tokens)
        return FusedJoints(self._kernels, self.plan(runs, tokens, tiling), tiling)

    def plan(self, runs: list[Rows], tokens: int, tiling: Tiling) -> Workspace:
        """Put the step's work list on the device."""
        grid = self._grid(tiling, tokens)
        listed = [
            work.Run(end - start, resident.offset, resident.layout.width) if resident else work.Run(end - start, -1, 0)
            for start, end, resident in runs
        ]
        work.plan_work(listed, tiling.tile_rows, tiling.items, len(self._space.scratch), self._staged[:grid].numpy())
        return self._space._replace(work=self._space.work[:grid].copy_(self._staged[:grid], non_blocking=True))
