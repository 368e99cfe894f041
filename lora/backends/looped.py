"""The torch backend: a loop over the step's adapters. The CPU path, and the reference for the other two."""

from bisect import bisect_left

from torch import Tensor
from torch.nn import functional

from loramux.base_model.joints import UnfusedJoints
from loramux.base_model.sites import Site
from loramux.kernels.operands import Norm
from loramux.kernels.reference import normalize
from loramux.kernels.select import Kernels
from loramux.kernels.variant_reference import OutputNorm, normalize_output
from loramux.lora.adapter import SiteUpdate
from loramux.lora.backends.backend import Rows
from loramux.lora.backends.looped_latent import LoopedLatentJoints


class LoopedAdapters:
    def __init__(self, runs: list[Rows]) -> None:
        self._runs = [(slice(start, end), resident.adapter.sites) for start, end, resident in runs if resident]
        self._shrunk: list[Tensor] = []

    def _updates(self, site: Site) -> list[tuple[slice, SiteUpdate]]:
        return [(rows, sites[site.index]) for rows, sites in self._runs if site.index in sites]

    def renormalize(self, site: Site, hidden: Tensor, eps: float, x: Tensor) -> None:
        for rows, update in self._updates(site):
            if update.norm is not None:
                x[rows] = normalize(hidden[rows], Norm(update.norm[: site.inputs], eps))

    def normalize_output(self, site: Site, y: Tensor, norm: OutputNorm, start: int) -> None:
        done = 0
        for rows, update in self._updates(site):
            if update.norm is not None:
                normalize_output(y[done : rows.start], norm)
                own = update.norm[start : start + norm.weight.numel()].view_as(norm.weight)
                normalize_output(y[rows], norm._replace(weight=own))
                done = rows.stop
        normalize_output(y[done:], norm)

    def shrink(self, site: Site, x: Tensor) -> None:
        self._shrunk = []
        for rows, update in self._updates(site):
            own = x[rows]
            self._shrunk += [functional.linear(own, pair.a) for pair in update.pairs if pair]

    def expand(self, site: Site, y: Tensor) -> None:
        shrunk, parts = iter(self._shrunk), y.split_with_sizes(site.widths, 1)
        for rows, update in self._updates(site):
            for pair, part in zip(update.pairs, parts, strict=True):
                if pair:
                    part[rows].addmm_(next(shrunk), pair.b.T, alpha=pair.scale)

    def finish(self, site: Site, y: Tensor) -> None:
        self.expand(site, y)
        for rows, update in self._updates(site):
            if update.gain is not None:
                y[rows] *= update.gain
            if update.bias is not None:
                y[rows] += update.bias

    def latent(self) -> LoopedLatentJoints:
        return LoopedLatentJoints(self._runs, self.finish)

    def adapt_expert(self, first: int, product: int, expert: int, tokens: list[int], x: Tensor, y: Tensor) -> None:
        for run, sites in self._runs:
            rows = slice(bisect_left(tokens, run.start), bisect_left(tokens, run.stop))
            if rows.start < rows.stop and (update := sites.get(first + product)):
                for pair, part in zip(update.pairs, y[rows].chunk(len(update.pairs), 1), strict=True):
                    if pair:
                        part.addmm_(functional.linear(x[rows], pair.a[expert]), pair.b[expert].T, alpha=pair.scale)


class LoopedBackend:
    capturable = False

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> UnfusedJoints:
        return UnfusedJoints(self._kernels, LoopedAdapters(runs))
