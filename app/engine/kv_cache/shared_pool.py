"""One pool for KV pages and adapters, as in S-LoRA: the integers of it. `runner/kv_memory.py` has the bytes.

The adapters' arena grows by blocks, and pays for each with as many pages, which may be any that no sequence holds. The
runner then moves the pages that lie in the block to the places of those, so no page's number ever changes.

What neither side holds is a cache of both prefixes and adapters, from which the least recently used goes first.
"""

import math

from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.kv_cache.page_pool import PagePool
from loramux.lora.memory.adapter_cache import AdapterCache, ResizeArena


class SharedPages(PagePool):
    """One rank's pages. Those that are lent count as available unless held adapters need their memory."""

    def __init__(self, count: int, lent: int, adapters: "SharedAdapterCache") -> None:
        super().__init__(count)
        self._adapters = adapters
        self._lent, self._free = self._free[:lent], self._free[lent:]  # the last ones, as in `KVMemory`
        for page in self._lent:
            self._holders[page] = 1

    @property
    def lendable(self) -> int:
        return super().available

    @property
    def available(self) -> int:
        return super().available + len(self._lent) - self._adapters.held_pages

    @property
    def used(self) -> int:
        return self.total - len(self._lent) - super().available

    @property
    def promised(self) -> int:
        return self._adapters.promised_pages

    def last_use(self, count: int) -> float:
        """When the first page that would be evicted for so many was released, or -inf if none would be."""
        return -math.inf if len(self._free) >= count else next(iter(self._idle.values()), math.inf)

    def take(self) -> int:
        if not self._free:
            self._adapters.give_back(self.last_use(1))
        return super().take()

    def lend(self, count: int) -> list[int]:
        pages = [PagePool.take(self) for _ in range(count)]
        self._lent += pages
        return pages

    def take_back(self, count: int) -> list[int]:
        pages, self._lent[-count:] = self._lent[-count:], []
        self.release(pages)
        return pages


class SharedAdapterCache(AdapterCache):
    """An adapter cache whose arena grows into the KV cache, and shrinks for it. It starts at `budget.adapter_bytes`."""

    def __init__(self, budget: Budget, dp_ranks: int) -> None:
        super().__init__(budget.adapter_bytes)
        self.capacity = budget.adapter_capacity
        self._block_pages, self._block_bytes = budget.block_pages, budget.block_bytes
        lent = self._pages_for(budget.adapter_bytes)
        self.ranks = [SharedPages(budget.pool_pages, lent, self) for _ in range(dp_ranks)]

    @property
    def held_pages(self) -> int:
        """Those whose memory held adapters have."""
        return self._pages_for(self._placed)

    @property
    def promised_pages(self) -> int:
        """Those whose memory held adapters wait for."""
        return self._pages_for(self.held) - self.held_pages

    def give_back(self, last_use: float) -> None:
        """Return a block to the KV cache, if that evicts only adapters that were released before `last_use`."""
        size = self._extents.size - self._block_bytes
        if size < self._placed:
            return
        while self.used > size and self._last_use() < last_use:
            self.evict(next(iter(self._idle)))
        if self.used <= size:
            self._resize(size, [pages.take_back(self._block_pages) for pages in self.ranks])

    def _make_room(self, size: int) -> bool:
        arena, block = self._extents.size, self._block_pages
        blocks = min(pages.lendable for pages in self.ranks) // block
        if self._placed + size > arena + blocks * self._block_bytes:
            return False
        lent: list[list[int]] = [[] for _ in self.ranks]
        while arena - self.used < size:
            if blocks and max(pages.last_use(block) for pages in self.ranks) < self._last_use():
                for own, pages in zip(lent, self.ranks, strict=True):
                    own += pages.lend(block)
                arena, blocks = arena + self._block_bytes, blocks - 1
            else:
                self.evict(next(iter(self._idle)))
        if lent[0]:
            self._resize(arena, lent)
        return True

    def _resize(self, size: int, pages: list[list[int]]) -> None:
        if moves := self._extents.resize(size):
            self._move(moves)
        self._ops.append(ResizeArena(size, pages))

    def _last_use(self) -> float:
        """When the adapter that would be evicted next was released."""
        return next(iter(self._idle.values()), math.inf)

    def _pages_for(self, size: int) -> int:
        return -(-size // self._block_bytes) * self._block_pages
