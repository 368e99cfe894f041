"""A rank's device tier. A thread cuts each adapter's part out of the host arena, and the pool then copies that."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from loramux.base_model.distributed.parallel_config import Shard
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.memory.pool import AdapterPool, Resident
from loramux.lora.memory.shards import cut_adapter, shard_specs

PAUSE = 0.0002  # seconds for which `advance` leaves the interpreter to the thread, as its callers spin


class ShardPool(AdapterPool):
    """Sizes are those of rank 0's parts."""

    def __init__(self, size: int, host: Tensor, shard: Shard, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(size, host, shard_specs(shard), dtype, device)
        self.cutter = ThreadPoolExecutor(1, "cutter")
        self._shard = shard
        self._wholes = host
        self._awaited: dict[str, tuple[int, Future[Tensor]]] = {}  # held, with the room that is kept for each
        self._cuts: dict[str, Future[Tensor]] = {}  # under way, even if no longer awaited
        self._staged: list[Resident] = []

    @property
    def copying(self) -> bool:
        return bool(self._cuts) or super().copying

    def measure(self, offset: int) -> int:
        """The bytes of this rank's part of the adapter at that offset in the host arena."""
        return packed_size(cut_adapter(self._wholes[offset:], self._shard, self.dtype), self.linear_specs, self.dtype)

    def hold(self, key: str, offset: int, size: int) -> None:
        if key in self._idle:
            return super().hold(key, offset, self[key].size)
        self.room -= aligned(size)
        self._cuts[key] = cut = self.cutter.submit(self._cut, offset)
        self._awaited[key] = aligned(size), cut

    def release(self, key: str) -> None:
        if key not in self._awaited:
            return super().release(key)
        self.room += self._awaited.pop(key)[0]

    def ready(self, key: str) -> bool:
        return key not in self._awaited and super().ready(key)

    def reading(self, key: str) -> bool:
        return key in self._cuts or super().reading(key)

    def advance(self) -> None:
        if self._cuts:
            wait([next(iter(self._cuts.values()))], PAUSE)
        while done := [key for key, cut in self._cuts.items() if cut.done()]:
            cut = self._cuts.pop(key := done[0])
            if key in self._awaited:
                self.room += self._awaited.pop(key)[0]
                self._host = cut.result()
                super().hold(key, 0, len(self._host))
                self._host = self._wholes
                self._staged.append(self[key])
        super().advance()
        for resident in [each for each in self._staged if each not in self._unsent.values()]:
            resident.missing = self._wholes[:0]  # even an empty view would keep the part's host memory
            self._staged.remove(resident)

    def _cut(self, offset: int) -> Tensor:
        part = cut_adapter(self._wholes[offset:], self._shard, self.dtype)
        out = torch.empty(
            packed_size(part, self.linear_specs, self.dtype), dtype=torch.uint8, pin_memory=self.arena.is_cuda
        )
        pack(part, self.linear_specs, self.dtype, out)
        return out
