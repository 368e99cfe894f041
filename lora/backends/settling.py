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
    def settle(self, done: Projection, y: Tensor, norm: OutputNorm | None) -> None:
        settle(y, norm, self._changes(done, y), skip=done.site.inputs)
        self._held = None


class SettlingBackend(TiledBackend):
    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> SettlingOverlappedJoints:
        return SettlingOverlappedJoints(*self.plan_overlap(runs, tokens, tiling_for(tokens)))
