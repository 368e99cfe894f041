"""Packing that takes DoRA's norms from the engine's weights, where the packer would read the whole checkpoint."""

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.client import EngineClient
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.packer.protocol import WeightedFolder


def takes_resident_norms(settings: EngineSettings) -> bool:
    """On a CPU the engine would be no quicker, and its steps would wait.

    A sleeping engine leaves the norms to the packer, whose last bits differ, so --deterministic always takes those.
    """
    return settings.device != "cpu" and not settings.deterministic


class PackerWithEngine:
    """What fills the host tier's extents. An adapter is whole when `pack` returns."""

    def __init__(self, packer: Packer, engine: EngineClient, resident_norms: bool) -> None:
        self._packer, self._engine, self._resident_norms = packer, engine, resident_norms
        self.measure = packer.measure

    async def pack(self, parts: list[WeightedFolder], offset: int, size: int) -> None:
        unfinished = await self._packer.pack(parts, offset, size, self._resident_norms)
        if unfinished and not await self._engine.finish_dora(offset):  # it sleeps, and its weights are away
            await self._packer.pack(parts, offset, size)
