"""A GPU's memory."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from loramux.app.common.messages import EngineSettings, MemoryPart
from loramux.app.engine.runner.device_memory import DeviceMemory, MemoryUnavailable, Region


class _TorchRegion:
    def __init__(self, size: int) -> None:
        self._data = torch.zeros(size, dtype=torch.uint8, device="cuda")

    def tensor(self) -> Tensor:
        return self._data

    def commit(self, ranges: list[range]) -> None:
        torch.cuda.synchronize()


class GpuMemory(DeviceMemory):
    """All of it is torch's, so it cannot be given back."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__()

    def graph_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def reserve(self, size: int) -> Region:
        return _TorchRegion(size)

    def save(self, parts: Collection[MemoryPart]) -> None:
        raise MemoryUnavailable("A GPU's memory cannot be released.")
