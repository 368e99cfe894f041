"""A rank's device tier. A thread cuts each adapter's part out of the host arena, and the pool then copies that."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from loramux.base_model.distributed.shard import Shard
from loramux.lora.memory.adapter_cache import CopyProgress, LoadAdapter
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.memory.pool import AdapterPool, Arena
from loramux.lora.memory.shards import cut_adapter, shard_specs

PAUSE = 0.0002  # seconds for which `advance` leaves the interpreter to the thread, as its callers spin


class ShardPool(AdapterPool):
    """The pool of one rank of several. Every rank's extents have the sizes of rank 0's parts, which are the largest."""

    def __init__(self, arena: Arena, host: Tensor, shard: Shard, dtype: torch.dtype) -> None:
        super().__init__(arena, host, shard_specs(shard), dtype)
        self.cutter = ThreadPoolExecutor(1, "cutter")
        self._shard = shard
        self._cuts: dict[str, Future[Tensor]] = {}  # under way, even if the adapter has been evicted since

    @property
    def copying(self) -> bool:
        return bool(self._cuts) or super().copying

    def measure(self, offset: int) -> int:
        """The bytes of this rank's part of the adapter at that offset in the host arena."""
        return packed_size(cut_adapter(self._host[offset:], self._shard, self.dtype), self.linear_specs, self.dtype)

    def advance(self) -> None:
        if self._cuts:
            wait([next(iter(self._cuts.values()))], PAUSE)
        for key in [key for key, cut in self._cuts.items() if cut.done()]:
            cut = self._cuts.pop(key)
            if key in self._residents:
                self._send(key, cut.result())
        super().advance()

    def progress(self) -> CopyProgress:
        progress = super().progress()
        progress.reading.update(self._cuts)
        return progress

    def acquire(self, keys: Iterable[str], done: Any) -> None:
        """They have arrived on rank 0. This rank may be behind, and then waits."""
        for key in keys:
            while key in self._cuts or key in self._unsent:
                self.advance()
            super().acquire([key], done)

    def _load(self, op: LoadAdapter) -> None:
        self._cuts[op.key] = self.cutter.submit(self._cut, op.source)

    def _cut(self, offset: int) -> Tensor:
        part = cut_adapter(self._host[offset:], self._shard, self.dtype)
        out = torch.empty(
            packed_size(part, self.linear_specs, self.dtype), dtype=torch.uint8, pin_memory=self.arena.is_cuda
        )
        pack(part, self.linear_specs, self.dtype, out)
        return out
