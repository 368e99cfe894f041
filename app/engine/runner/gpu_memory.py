"""A GPU's memory. A sleep takes it from under the tensors and graphs, whose addresses stay.

| What | Comes from | In a sleep |
| Weights and buffers | Torch, while `kept` | Goes to the host, as the part `weights` |
| KV cache and adapters | Regions | Is dropped, as the part `kv_cache` |
| The graphs' activations | Torch, in `graph_pool` | The same |
| Other steps' and sampling's | Torch's cache, which `hold` fills | The same |
| Any other tensor | Torch | Stays |
"""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from loramux.app.common.free_memory import free_memory
from loramux.app.common.messages import MEMORY_PARTS, EngineSettings, MemoryPart
from loramux.app.engine.runner import virtual_memory
from loramux.app.engine.runner.device_memory import MIB, DeviceMemory, MemoryUnavailable, Region, granules
from loramux.base_model.config import ModelRejected

log = structlog.get_logger()
CONTEXT = 768 * MIB  # an allowance for what CUDA takes in each process, with our kernels
FOR_CUDA = 128 * MIB  # stays free for kernels that load later

# What the memory of engines that are gone still needs. A finalizer could run in the middle of a graph's capture.
_abandoned: list[Callable[[], None]] = []


class _GpuRegion:
    def __init__(self, size: int) -> None:
        self._size, self._extent = size, virtual_memory.reserve(size)
        self.committed: list[range] = []
        self._mapped: list[range] = []
        weakref.finalize(self, _abandoned.append, partial(_free_region, self._extent, self._mapped))
        self.commit([range(1)])

    def tensor(self) -> Tensor:
        return virtual_memory.as_tensor(self._extent.start, self._size, self)

    def commit(self, ranges: list[range]) -> None:
        self.release()
        self.committed = [self._extent[each.start : each.stop] for each in granules(ranges)]
        self.restore()

    def release(self) -> None:
        _unmap_all(self._mapped)

    def restore(self) -> None:
        for extent in self.committed:
            virtual_memory.map_memory(extent)
            self._mapped.append(extent)
            virtual_memory.zero(extent)
        torch.cuda.synchronize()


class _HostCopy:
    """Page-locked memory with a place for each of some extents."""

    def __init__(self, extents: list[range]) -> None:
        start = virtual_memory.allocate_host(sum(map(len, extents)))
        weakref.finalize(self, _abandoned.append, partial(virtual_memory.free_host, start))
        self.places: dict[range, int] = {}
        for extent in extents:
            self.places[extent], start = start, start + len(extent)


class GpuMemory(DeviceMemory):
    """`limit` is the most that this process may have of the card, if that is less than what is free."""

    def __init__(self, settings: EngineSettings) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise ModelRejected("The server needs torch's native allocator. Take `backend` out of PYTORCH_ALLOC_CONF.")
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # those would bypass our allocator
        self._total, self._ranks = torch.cuda.mem_get_info()[1], settings.tensor_parallel
        share = self._total // settings.sharers  # replicas start together, so what is free now may be another's
        self.limit = min(settings.gpu_memory or share, share) if settings.gpu_memory or settings.sharers > 1 else None
        self.outside_torch = CONTEXT  # counts against the limit. On a shared card, a process cannot measure it
        self._gpu_regions: list[_GpuRegion] = []
        self._open: dict[MemoryPart, torch.cuda.MemPool] = {}  # torch frees nothing of a pool until it is closed
        self._pools: dict[MemoryPart, set[tuple[int, int]]] = {part: set() for part in MEMORY_PARTS}
        self._unmapped: set[range] = set()  # of the pools' segments
        self._saved: _HostCopy | None = None
        self._held = 0
        gc.collect()
        self.trim()

    @property
    def committed(self) -> int:
        return sum(len(extent) for region in self._gpu_regions for extent in region.committed)

    def available(self) -> int:
        """What this process could take beyond what it has."""
        free = torch.cuda.mem_get_info()[0]
        own = self.outside_torch + torch.cuda.memory_reserved() + self.committed
        return free if self.limit is None else min(free, self.limit - own)

    def peak(self) -> int:
        """The most that tensors which are gone again have taken at once, since the last `trim`."""
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def hold(self, size: int) -> None:
        """Put so much into torch's cache in one piece, now and at each wake, so that no other process takes it."""
        self._held = size
        torch.empty(size, dtype=torch.uint8, device="cuda")

    @contextmanager
    def kept(self) -> Iterator[None]:
        pool = self._pool("weights")
        torch._C._cuda_beginAllocateToPool(0, pool)  # `use_mem_pool` would leave out the loader's threads
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(0, pool)
            torch._C._cuda_releasePool(0, pool)

    def graph_pool(self) -> Any:
        return self._pool("kv_cache")

    def trim(self) -> None:
        torch.cuda.synchronize()
        self._open.clear()
        while _abandoned:
            _abandoned.pop()()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def cap(self) -> None:
        spare = max(self.available() - FOR_CUDA, FOR_CUDA)
        reserved, tensors = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        torch.cuda.set_per_process_memory_fraction((reserved + spare) / self._total)
        pools = {part: sum(map(len, self._segments(part))) for part in MEMORY_PARTS}
        log.info("GPU memory taken", regions=self.committed, torch=reserved, tensors=tensors, spare=spare, **pools)

    def reserve(self, size: int) -> Region:
        self._gpu_regions.append(_GpuRegion(size))
        return self._gpu_regions[-1]

    def save(self, parts: Collection[MemoryPart]) -> None:
        torch.cuda.synchronize()
        if "weights" in parts:
            segments = self._segments("weights")
            self._saved = saved = self._saved or self._make_host_copy(segments)  # kept, as locking it takes seconds
            for segment in segments:
                virtual_memory.copy(saved.places[segment], segment.start, len(segment))

    def release(self, parts: Collection[MemoryPart]) -> None:
        torch.cuda.synchronize()
        if "kv_cache" in parts:
            self.trim()
            for region in self._gpu_regions:
                region.release()
        for segment in {each for part in parts for each in self._segments(part)} - self._unmapped:
            virtual_memory.unmap(segment)
            self._unmapped.add(segment)

    def restore(self, parts: Collection[MemoryPart]) -> None:
        torch.cuda.synchronize()
        segments, free = [each for part in parts for each in self._segments(part)], torch.cuda.mem_get_info()[0]
        needed = sum(map(len, segments)) + (self.committed + self._held + FOR_CUDA if "kv_cache" in parts else 0)
        refusal = MemoryUnavailable(
            f"Waking takes {needed // MIB} MiB of the GPU, and {free // MIB} were free. "
            "Have the other process free its memory, as with torch.cuda.empty_cache(), and wake again."
        )
        if free < needed:
            raise refusal
        try:
            self._map(segments, "kv_cache" in parts)
        except torch.OutOfMemoryError:
            raise refusal from None

    def _map(self, segments: list[range], with_regions: bool) -> None:
        for segment in segments:
            virtual_memory.map_memory(segment)
            self._unmapped.remove(segment)
            if self._saved and segment in self._saved.places:
                virtual_memory.copy(segment.start, self._saved.places[segment], len(segment))
            else:
                virtual_memory.zero(segment)
        if with_regions:
            for region in self._gpu_regions:
                region.restore()
            self.hold(self._held)
        torch.cuda.synchronize()

    def _pool(self, part: MemoryPart) -> tuple[int, int]:
        if part not in self._open:
            self._open[part] = torch.cuda.MemPool(virtual_memory.allocator())
            self._pools[part].add(self._open[part].id)
        return self._open[part].id

    def _segments(self, part: MemoryPart) -> list[range]:
        own = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] in self._pools[part])
        return [range(each["address"], each["address"] + each["total_size"]) for each in own]

    def _make_host_copy(self, segments: list[range]) -> _HostCopy:
        needed, free = sum(map(len, segments)) * self._ranks, free_memory()
        refusal = MemoryUnavailable(
            f"A sleep keeps the weights in {needed // MIB} MiB of page-locked host memory, and {free // MIB} are free. "
            "Lower --host-adapter-memory or --host-kv-memory, or release only the tag kv_cache."
        )
        if free < needed:
            raise refusal
        try:
            return _HostCopy(segments)
        except torch.OutOfMemoryError:
            raise refusal from None


def _unmap_all(mapped: list[range]) -> None:
    torch.cuda.synchronize()
    while mapped:
        virtual_memory.unmap(mapped.pop())


def _free_region(extent: range, mapped: list[range]) -> None:
    _unmap_all(mapped)
    virtual_memory.unreserve(extent)
