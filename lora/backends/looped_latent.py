"""The torch backend's joints for latent attention. `kernels.latent` says how an adapter is absorbed."""

from collections.abc import Callable

import torch
from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.base_model.sites import Site
from loramux.kernels import latent_reference as reference
from loramux.kernels.latent_reference import Latent
from loramux.kernels.operands import Norm, Placement
from loramux.lora.adapter import SiteUpdate


class LoopedLatentJoints:
    def __init__(self, runs: list[tuple[slice, dict[int, SiteUpdate]]], finish: Callable[[Site, Tensor], None]) -> None:
        self._runs = runs
        self._finish = finish

    def _updates(self, latent: Latent) -> list[tuple[slice, SiteUpdate]]:
        return [(rows, sites[latent.site]) for rows, sites in self._runs if latent.site in sites]

    def compress(self, done: Projection, y: Tensor, latent: Latent, to: Placement) -> Tensor:
        self._finish(done.site, y)
        queries = reference.compress(y, latent, to)
        for rows, sites in self._runs:
            query_norm = latent.query_norm and _own(latent.query_norm, sites.get(latent.site - 1))
            norm = _own(latent.norm, sites.get(latent.site))
            if norm is not latent.norm or query_norm is not latent.query_norm:
                place = to._replace(positions=to.positions[rows], slots=to.slots[rows])
                queries[rows] = reference.compress(y[rows], latent._replace(query_norm=query_norm, norm=norm), place)
        return queries

    def absorb(self, done: Projection | None, queries: Tensor, latent: Latent, to: Placement) -> None:
        if done:
            self._finish(done.site, queries)
        (heads, rank, width), updates = latent.keys.shape, self._updates(latent)
        plain = queries.unflatten(1, (heads, -1))[..., :width]
        for rows, update in updates:
            if update.gain is not None:
                plain[rows] *= update.gain.view(heads, -1)[:, :width]
        reference.absorb(queries, latent, to)
        for rows, update in updates:
            if pair := update.pairs[0]:
                shrunk = torch.einsum("thk,hkr->thr", plain[rows], pair.b.unflatten(0, (heads, -1))[:, :width])
                to.queries[rows, :, :rank].add_(shrunk @ pair.a, alpha=pair.scale)

    def emit(self, attended: Tensor, latent: Latent) -> Tensor:
        heads, _, skip = latent.keys.shape
        out = reference.emit(attended, latent)
        for rows, update in self._updates(latent):
            own = out[rows].unflatten(1, (heads, -1))
            if pair := update.pairs[0]:
                b = pair.b.unflatten(0, (heads, -1))[:, skip:]
                own.add_(torch.einsum("thr,hvr->thv", attended[rows] @ pair.a.T, b), alpha=pair.scale)
            if update.gain is not None:
                own *= update.gain.view(heads, -1)[:, skip:]
            if update.bias is not None:
                own += update.bias.view(heads, -1)[:, skip:]
        return out


def _own(norm: Norm, update: SiteUpdate | None) -> Norm:
    return norm if update is None or update.norm is None else Norm(update.norm, norm.eps)
