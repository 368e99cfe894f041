"""Choose a backend by its name."""

from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.lora.backends.backend import Backend, Capacity
from loramux.lora.backends.looped import LoopedBackend


def select_backend(name: str, decoder: Decoder, arena: Tensor, capacity: Capacity) -> Backend:
    if name == "torch" or (name == "auto" and arena.device.type == "cpu"):
        return LoopedBackend(decoder.kernels)
    if name == "flashinfer":  # this and the next need the `cuda` extra
        from loramux.lora.backends.grouped import GroupedBackend

        return GroupedBackend(decoder, arena)
    from loramux.lora.backends.tiled import TiledBackend

    return TiledBackend(arena, capacity)
