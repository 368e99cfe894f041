"""KV pages, and the prefix cache that keeps them once their sequences have ended."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import Protocol


class LowerTier(Protocol):
    """Keeps the contents of pages that have left a pool, under their keys."""

    def __contains__(self, key: bytes) -> bool: ...

    def evicted(self, page: int, key: bytes, worth_keeping: bool) -> None:
        """The page still has its contents."""

    def restore(self, keys: list[bytes]) -> list[int]:
        """Take and publish a page of the pool for each key."""


class PagePool:
    """An allocator of pages. Each is free, held by sequences, or idle: kept for its key, until the room is needed."""

    def __init__(self, count: int) -> None:
        self.total = count - 1  # page 0 takes the runner's padding
        self._free = list(range(count - 1, 0, -1))
        self._idle: OrderedDict[int, int] = OrderedDict()  # least recently used first, with the time of release, or 0
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.lower: LowerTier | None = None
        self.turnover = 0  # pages that have been taken or have become idle, since the start

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key or (self.lower is not None and key in self.lower)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def used(self) -> int:
        return self.total - self.available

    @property
    def promised(self) -> int:
        """Pages that new sequences must leave available, since others wait for their memory."""
        return 0

    @property
    def cached(self) -> int:
        """Pages that have a key."""
        return len(self._keys)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run at the start of `keys`, with 0 for each that the lower tier has."""
        pages = []
        for key in keys:
            if not (page := self._by_key.get(key, 0)) and key not in self:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        """How many of those that are available it takes to claim these."""
        return sum(not page or page in self._idle for page in pages)

    def claim(self, keys: list[bytes]) -> list[int]:
        """Hold the pages that `match` finds. Those of the lower tier get their contents later."""
        pages = self.match(keys)
        self.share([page for page in pages if page])
        if self.lower and (away := [n for n, page in enumerate(pages) if not page]):
            for n, page in zip(away, self.lower.restore([keys[n] for n in away]), strict=True):
                pages[n] = page
        return pages

    def next_evicted(self, count: int) -> list[tuple[int, bytes]]:
        """The pages and keys that taking so many would evict, but for those that were meant to go soon."""
        idle = islice(self._idle.items(), max(count - len(self._free), 0))
        return [(page, self._keys[page]) for page, released in idle if released]

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def take(self) -> int:
        """An empty page. One must be available."""
        if not self._free:
            self._evict(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        self.turnover += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page to later sequences. The steps that fill it must come before any that is scheduled later."""
        if twin := self._by_key.get(key):
            if twin not in self._idle:
                return
            self._evict(twin)  # it would be evicted before the pages that follow this one
        self._by_key[key], self._keys[page] = page, key

    def forget_keys(self) -> None:
        """Idle pages become free, and held ones will when they are released."""
        self._free += self._idle
        for each in self._idle, self._by_key, self._keys:
            each.clear()

    def forget(self, page: int) -> None:
        """A held page loses its key."""
        del self._by_key[self._keys.pop(page)]

    def promote(self, key: bytes) -> bool:
        """Make its page, if that is idle, the last to be evicted. Returns whether there is one."""
        if (page := self._by_key.get(key, 0)) in self._idle:
            self._idle.move_to_end(page)
        return bool(page)

    def demote(self, key: bytes) -> None:
        """Make its page, if that is idle, the next to be evicted."""
        if (page := self._by_key.get(key, 0)) in self._idle:
            self._idle[page] = 0
            self._idle.move_to_end(page, last=False)

    def release(self, pages: Iterable[int], soon: bool = False) -> None:
        """Those given first are evicted first. With `soon`, they go before all that are idle now."""
        now = 0 if soon else time.monotonic_ns()
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = now
                self.turnover += 1
                if soon:
                    self._idle.move_to_end(page, last=False)
            else:
                self._free.append(page)

    def _evict(self, page: int) -> None:
        """An idle page loses its key, and becomes free."""
        if self.lower:
            self.lower.evicted(page, self._keys[page], worth_keeping=self._idle[page] > 0)
        del self._idle[page], self._by_key[self._keys.pop(page)]
        self._free.append(page)
