"""The Triton backend for layers that differ from Llama's. It always overlaps, as the fused kernels are Llama's."""

from torch import Tensor

from loramux.base_model.projection import Projection
from loramux.kernels.tuning import tiling_for
from loramux.kernels.variant_reference import OutputNorm
from loramux.kernels.variant_rows import settle
from loramux.lora.backends.backend import Rows
from loramux.lora.backends.overlapped import OverlappedJoints
from loramux.lora.backends.tiled import TiledBackend


class SettlingOverlappedJoints(OverlappedJoints):
    def __init__(self, planned: OverlappedJoints) -> None:
        super().__init__(planned.plan, planned._tiling, planned._side)

    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        settle(y, norm, self._changes(done, y), skip=done.site.inputs)


class SettlingBackend(TiledBackend):
    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> SettlingOverlappedJoints:
        planned = self.overlapped(runs, tokens, tiling_for(tokens))
        assert isinstance(planned, OverlappedJoints)
        return SettlingOverlappedJoints(planned)
