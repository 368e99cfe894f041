"""The Triton backend for layers that differ from Llama's. It always overlaps, as the fused kernels are Llama's."""

import torch
from torch import Tensor

from loramux.base_model.experts import Mixture
from loramux.base_model.projection import Projection
from loramux.base_model.sites import Site
from loramux.kernels.changes import Changes
from loramux.kernels.experts import fused
from loramux.kernels.experts.routing import logit_shares
from loramux.kernels.experts.tuning import Launch, Tiling
from loramux.kernels.streams import Side
from loramux.kernels.tuning import tiling_for
from loramux.kernels.variant_reference import OutputNorm
from loramux.kernels.variant_rows import settle
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.overlapped import OverlappedJoints
from loramux.lora.backends.overlapped_latent import OverlappedLatentJoints
from loramux.lora.backends.tiled import TiledBackend

# For steps of any size, so that a row's sums run in the same order in every batch.
ORDERED_EXPERTS = Tiling(32, Launch(64, 256, warps=4, stages=4), Launch(64, 256, warps=4, stages=4))


class SettlingOverlappedJoints(OverlappedJoints):
    def __init__(self, planned: OverlappedJoints, experts_side: Side) -> None:
        """Routed experts have a stream of their own, as shared ones may run beside them."""
        super().__init__(planned.plan, planned._tiling, planned._side, planned._marks)
        self._experts_side = experts_side

    def _owners(self, site: Site) -> Changes:
        return Changes(self.plan.header, self.plan.arena, None, None, site.index, -1)

    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        settle(y, norm, self._changes(done, y), skip=done.site.inputs)

    def normalize(self, site: Site, start: int, y: Tensor, norm: OutputNorm) -> None:
        settle(y, norm, self._owners(site), skip=start)

    def _start(self, following: Projection, x: Tensor) -> None:
        if following.site.kind != "router":  # which `mix` sees to
            super()._start(following, x)

    def latent(self) -> OverlappedLatentJoints:
        return OverlappedLatentJoints(self._changes)

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor) -> Tensor:
        router, ordered = self._owners(mixture.router.site), self._tiling.ordered
        shares = logit_shares(seen, mixture.router_weight, mixture.router.bias, ordered, router)
        adapters = fused.Adapters(router, self._experts_side)
        return fused.mix(x, shares, mixture.routing, mixture.weights, adapters, ORDERED_EXPERTS if ordered else None)


class SettlingBackend(TiledBackend):
    def __init__(self, arena: Tensor, capacity: Capacity, ordered: bool = False, silu: bool = True) -> None:
        super().__init__(arena, capacity, ordered, silu)
        self._experts_sides = {priority: torch.cuda.Stream(priority=priority) for priority in self._streams}

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> SettlingOverlappedJoints:
        tiling = tiling_for(tokens, self._ordered)
        planned = self.overlapped(runs, tokens, tiling)
        assert isinstance(planned, OverlappedJoints)
        return SettlingOverlappedJoints(planned, self._experts_sides.get(tiling.priority))
