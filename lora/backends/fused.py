"""Joints that are an expand and a shrink, which also do the base's work at that place."""

from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.kernels.fused.expand import expand_activate, expand_add, expand_rotate
from loramux.kernels.fused.items import Workspace
from loramux.kernels.fused.shrink import shrink
from loramux.kernels.operands import Input, Placement
from loramux.kernels.rows import new_input, quantize
from loramux.kernels.tuning import Options, Tiling


class FusedJoints:
    def __init__(self, space: Workspace, tiling: Tiling) -> None:
        self._space = space
        self._tiling = tiling

    def _options(self, name: str) -> Options:
        return self._tiling.options(name)

    def _shrink(self, following: Projection, x: Tensor, out: Input | None) -> None:
        site = following.site
        shrink(self._space, site.index, len(site.slices), x, following.norm, out, self._options(f"shrink_{site.kind}"))

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        assert following.norm
        site = done.site.index if done else -1
        expand_add(self._space, site, y, hidden, following.site.index, following.norm.weight, self._options("add"))
        out = new_input(hidden, hidden.shape[1], following.fp8)
        self._shrink(following, hidden, out)
        return out

    def add(self, done: Projection, y: Tensor, hidden: Tensor) -> None:
        # The stats are not read, so any row will do as the weight of the next norm.
        expand_add(self._space, done.site.index, y, hidden, -1, y, self._options("add"))

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        expand_rotate(self._space, done.site.index, y, to, self._options("rotate"))

    def feed(self, x: Tensor, following: Projection) -> Input:
        out = quantize(x) if following.fp8 else Input(x)
        self._shrink(following, x, None)
        return out

    def activate(self, done: Projection, y: Tensor, following: Projection) -> Input:
        x = expand_activate(self._space, done.site.index, y, self._options("activate"))
        out = new_input(x, x.shape[1], fp8=True) if following.fp8 else None
        self._shrink(following, x, out)
        return out or Input(x)
