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
from loramux.kernels.low_rank import shrink
from loramux.kernels.tuning import tiling_for
from loramux.kernels.variant_reference import OutputNorm
from loramux.kernels.variant_rows import settle
from loramux.lora.backends.backend import Rows
from loramux.lora.backends.overlapped import OverlappedJoints, _Pending
from loramux.lora.backends.overlapped_latent import OverlappedLatentJoints
from loramux.lora.backends.tiled import TiledBackend

# For steps of any size, so that a row's sums run in the same order in every batch.
ORDERED_EXPERTS = Tiling(32, Launch(64, 256, warps=4, stages=4), Launch(64, 256, warps=4, stages=4))


class SettlingOverlappedJoints(OverlappedJoints):
    def __init__(self, planned: OverlappedJoints) -> None:
        super().__init__(planned.plan, planned._tiling, planned._side)

    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        settle(y, norm, self._changes(done, y), skip=done.site.inputs)

    def normalize(self, site: Site, start: int, y: Tensor, norm: OutputNorm) -> None:
        settle(y, norm, Changes(self.plan.header, self.plan.arena, None, None, site.index, -1), skip=start)

    def _start(self, following: Projection, x: Tensor) -> None:
        if following.site.kind != "router":
            return super()._start(following, x)
        self._pending = _Pending(x, x)  # there is no delta: the kernel that routes does the expand
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            shrink(self.plan, following.site.index, 1, x, self._tiling, self._tiling.launches["shrink_out"])

    def latent(self) -> OverlappedLatentJoints:
        return OverlappedLatentJoints(self._changes)

    def mix(self, mixture: Mixture, x: Tensor, seen: Tensor) -> Tensor:
        ordered = self._tiling.ordered
        shares = logit_shares(seen, mixture.router_weight, mixture.router.bias, ordered)
        adapters = fused.Adapters(self._changes(mixture.router, x), self._side)
        return fused.mix(x, shares, mixture.routing, mixture.weights, adapters, ORDERED_EXPERTS if ordered else None)


class SettlingBackend(TiledBackend):
    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> SettlingOverlappedJoints:
        planned = self.overlapped(runs, tokens, tiling_for(tokens, self._ordered))
        assert isinstance(planned, OverlappedJoints)
        return SettlingOverlappedJoints(planned)
