"""Choose a backend by its name."""

from typing import Protocol

from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.base_model.joints import Joints
from loramux.base_model.variants import SettlingJoints, Variant, VariantJoints
from loramux.lora.backends.backend import Backend, Capacity, Rows
from loramux.lora.backends.looped import LoopedBackend


class _Settling(Protocol):
    capturable: bool

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> SettlingJoints: ...


class VariantBackend:
    def __init__(self, variant: Variant, inner: _Settling) -> None:
        self.capturable = inner.capturable
        self._variant = variant
        self._inner = inner

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> Joints:
        return VariantJoints(self._variant, self._inner.prepare(runs, tokens, captured))


def select_backend(name: str, decoder: Decoder, arena: Tensor, capacity: Capacity) -> Backend:
    backend: _Settling
    if name == "torch" or (name == "auto" and arena.device.type == "cpu"):
        backend = LoopedBackend(decoder.kernels)
    elif name == "flashinfer":  # this and the next two need the `cuda` extra
        from loramux.lora.backends.grouped import GroupedBackend

        backend = GroupedBackend(decoder, arena)
    elif decoder.variant:
        from loramux.lora.backends.settling import SettlingBackend

        backend = SettlingBackend(arena, capacity, decoder.ordered, silu=not decoder.variant.gelu)
    else:
        from loramux.lora.backends.tiled import TiledBackend

        return TiledBackend(arena, capacity, decoder.ordered)
    return VariantBackend(decoder.variant, backend) if decoder.variant else backend
