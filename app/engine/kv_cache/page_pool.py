"""KV pages, and the prefix cache that keeps them once their sequences have ended."""

import time
from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """An allocator of pages. Each is free, held by sequences, or idle: kept for its key, until the room is needed."""

    def __init__(self, count: int) -> None:
        self.total = count - 1  # page 0 takes the runner's padding
        self._free = list(range(count - 1, 0, -1))
        self._idle: OrderedDict[int, int] = OrderedDict()  # least recently used first, with the time of release, or 0
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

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

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run at the start of `keys`."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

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
                if soon:
                    self._idle.move_to_end(page, last=False)
            else:
                self._free.append(page)

    def _evict(self, page: int) -> None:
        """An idle page loses its key, and becomes free."""
        del self._idle[page], self._by_key[self._keys.pop(page)]
        self._free.append(page)
