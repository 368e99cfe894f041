"""The device's memory, in the parts that sleep gives back. This is a CPU's, and `gpu_memory.py` has a GPU's."""

import mmap
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from loramux.app.common.messages import MemoryPart

MIB = 1 << 20
GRANULE = 2 * MIB  # a page of the GPU's


class MemoryUnavailable(Exception):
    """A sleep or a wake lacks memory. Its message names the cause and the remedy."""


class Region(Protocol):
    """A range of addresses, whose memory can come and go."""

    def tensor(self) -> Tensor:
        """All of it, in bytes."""

    def commit(self, ranges: list[range]) -> None:
        """From now on these bytes have memory, which is all zeros. The others may not be touched."""


def granules(ranges: list[range]) -> list[range]:
    """The runs of whole granules that hold these ascending ranges."""
    runs: list[range] = []
    for each in filter(None, ranges):
        start, stop = each.start - each.start % GRANULE, each.stop + -each.stop % GRANULE
        runs.append(range(runs.pop().start if runs and runs[-1].stop >= start else start, stop))
    return runs


class _HostRegion:
    """The system gives it memory where it is written."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, size, mmap.MAP_PRIVATE)

    def tensor(self) -> Tensor:
        return torch.frombuffer(self._map, dtype=torch.uint8)

    def commit(self, ranges: list[range]) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)


class DeviceMemory:
    """The part `kv_cache` is the regions. The weights of a CPU are in host memory already, and stay there."""

    def __init__(self) -> None:
        self._regions: list[Region] = []

    def kept(self) -> AbstractContextManager[object]:
        """The tensors that are made meanwhile, on any thread, belong to the part `weights`. It does not nest."""
        return nullcontext()

    def graph_pool(self) -> Any:
        """For CUDA graphs that are captured before the next `trim`. It belongs to the part `kv_cache`."""
        raise NotImplementedError

    def trim(self) -> None:
        """Give back the memory of all tensors that have been freed."""

    def cap(self) -> None:
        """Keep this process's tensors to the memory that the plan has left for them."""

    def reserve(self, size: int) -> Region:
        self._regions.append(_HostRegion(size))
        return self._regions[-1]

    def save(self, parts: Collection[MemoryPart]) -> None:
        """Copy to the host what must outlast `release`. Raises MemoryUnavailable."""

    def release(self, parts: Collection[MemoryPart]) -> None:
        """Nothing may be launched until all parts are restored."""
        for region in self._regions if "kv_cache" in parts else ():
            region.commit([])

    def restore(self, parts: Collection[MemoryPart]) -> None:
        """The regions come back as zeros. Raises MemoryUnavailable, after which `release` must be called."""
