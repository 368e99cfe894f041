"""The Triton backend's joints for latent attention. An adapter on the absorbed projection adds no kernel."""

from collections.abc import Callable

from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.kernels import latent as kernels
from loramux.kernels.changes import Changes
from loramux.kernels.latent_reference import Latent
from loramux.kernels.operands import Placement
from loramux.kernels.variant_rows import settle


class OverlappedLatentJoints:
    def __init__(self, changes: Callable[[Projection | None, Tensor], Changes]) -> None:
        self._changes = changes

    def compress(self, done: Projection, y: Tensor, latent: Latent, to: Placement) -> Tensor:
        return kernels.compress(y, latent, to, self._changes(done, y))

    def absorb(self, done: Projection | None, queries: Tensor, latent: Latent, to: Placement) -> None:
        changes = self._changes(done, queries)
        if done:
            settle(queries, None, changes)
        kernels.absorb(queries, latent, to, changes)

    def emit(self, attended: Tensor, latent: Latent) -> Tensor:
        return kernels.emit(attended, latent, self._changes(None, attended))
