"""Joints whose shrink and expand run beside the base product. The kernel that reads the product adds their delta."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.kernels import rows, tiles
from loramux.kernels.changes import Changes
from loramux.kernels.low_rank import Plan, expand, shrink
from loramux.kernels.operands import Input, Norm, Placement
from loramux.kernels.streams import Side, fork, rejoin
from loramux.kernels.tall_activation import activate_tall
from loramux.kernels.tuning import Tiling


class _Pending(NamedTuple):
    """Held until the delta is read, so that no tensor of the main stream takes their memory."""

    x: Tensor
    delta: Tensor


class OverlappedJoints:
    def __init__(self, plan: Plan, tiling: Tiling, side: Side, marks: Tensor | None) -> None:
        """With the plan's `marks`, gate-up must end in `activate`, which does the expand for those rows."""
        self.plan = plan
        self._marks = marks
        self._tiling = tiling
        self._side = side
        self._pending: _Pending | None = None

    def _start(self, following: Projection, x: Tensor) -> None:
        site, tiling, delta = following.site, self._tiling, x.new_empty(len(x), following.site.outputs)
        self._pending = _Pending(x, delta)
        counted = tiles.EXPANDED if site.kind == "gate_up" and self._marks is not None else tiles.TILES
        with fork(self._side):
            shrink(self.plan, site.index, len(site.slices), x, tiling, tiling.launches[f"shrink_{site.kind}"])
            expand(self.plan, site.index, site.widths, delta, tiling, tiling.launches[f"expand_{site.kind}"], counted)

    def _changes(self, done: Projection | None, y: Tensor, following: Projection | None = None) -> Changes:
        delta = y  # stands in where there is none
        if done and self._pending:
            delta = self._pending.delta
            rejoin(self._side)
        header, _, arena, shrunk = self.plan
        return Changes(header, arena, shrunk, delta, *(p.site.index if p else -1 for p in (done, following)))

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        assert following.norm
        plain = torch.empty_like(y) if following.fp8 else None
        out = rows.add_norm(y, hidden, following.norm, following.fp8, self._changes(done, y, following), plain)
        self._start(following, out.values if plain is None else plain)
        return out

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        rows.add_norm(y, hidden, Norm(y, 1.0), False, self._changes(done, y))  # the norm goes unused
        self._pending = None

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        rows.rotate(y, to, self._changes(done, y))

    def feed(self, x: Tensor, following: Projection) -> Input:
        self._start(following, x)
        return rows.quantize(x) if following.fp8 else Input(x)

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        out, changes = rows.new_input(y, following.site.inputs, following.fp8), self._changes(done, y)
        x = torch.empty_like(out.values, dtype=y.dtype) if following.fp8 else out.values
        if self._marks is not None:
            activate_tall(self.plan, done.site.index, y, x, self._tiling)
        rows.activate_into(y, out, changes, x if following.fp8 else None, self._marks)
        self._start(following, x)
        return out
