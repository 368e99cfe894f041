"""The prefix cache's host tier: pages that leave the device go on under the same keys, in slots of host memory.

No step ever waits for a copy:

- The idle pages that are next to be evicted are copied out ahead of time.
- A sequence that starts sits out until its prefix is back, and until the pages that it evicts are out.
- A page that is evicted for anything else, such as a decoding sequence, is lost unless it is out already.

A copy holds its slots until it is done, and its pages too if they have a new owner, who might give them up.
"""

from collections.abc import Iterable
from functools import partial

from loramux.app.engine.kv_cache.copies import CopyQueue, PageKind
from loramux.app.engine.kv_cache.page_pool import PagePool

Keyed = tuple[int, bytes]  # a page of the device's, and its key


class HostCache:
    """The host's slots for one pool of pages, whose `LowerTier` it is."""

    def __init__(self, pool: PagePool, slots: int, ahead: int, copies: CopyQueue, dp_rank: int, kind: PageKind) -> None:
        """So many pages `ahead` of eviction are copied out."""
        self.slots = PagePool(slots + 1)
        self.spilled = self.restored = 0  # pages, since the start
        self._pool, self._copies, self._order = pool, copies, partial(copies.add, dp_rank, kind)
        self._ahead = max(min(ahead, slots // 4, pool.total), 1)
        self._looked = 0  # the pool's turnover when it last looked ahead
        self._leaving: dict[int, tuple[int, int]] = {}  # by page: its copy's ticket and slot
        self._arriving: dict[bytes, int] = {}  # tickets, by key
        self._evicted: list[Keyed] | None = None  # by the sequence that is starting, if one is
        self._wanted: list[tuple[int, int, bytes]] = []  # by that sequence: each page, its slot and its key
        pool.lower = self

    def __contains__(self, key: bytes) -> bool:
        return key in self.slots

    def evicted(self, page: int, key: bytes, worth_keeping: bool) -> None:
        if self._evicted is not None and (worth_keeping or page in self._leaving):
            self._evicted.append((page, key))
        elif leaving := self._leaving.pop(page, None):  # it may be overwritten while it is read
            self.slots.forget(leaving[1])
        else:
            self.slots.promote(key)

    def restore(self, keys: list[bytes]) -> list[int]:
        slots = self.slots.match(keys)
        self.slots.share(slots)
        pages = [self._pool.take() for _ in keys]
        for page, key in zip(pages, keys, strict=True):
            self._pool.publish(page, key)
        self._wanted += zip(pages, slots, keys, strict=True)
        return pages

    def begin_admission(self) -> None:
        self._evicted = []

    def end_admission(self, keys: Iterable[bytes], more: int) -> int:
        """Order the copies for a sequence whose cached prefix has these keys. Returns the ticket that it awaits.

        Its chunks may take so many `more` pages as they run.
        """
        evicted, self._evicted = self._evicted or [], None
        losing = evicted + self._pool.next_evicted(min(more, self._ahead))
        self._spill(losing)
        ticket = max((self._leaving[page][0] for page, _ in losing if page in self._leaving), default=0)
        if taken := [page for page, _ in evicted if page in self._leaving]:
            self._hold(taken, ticket)
        if self._wanted:
            self._bring_back(*map(list, zip(*self._wanted, strict=True)))
            self._wanted = []
        return max(ticket, 0, *(self._arriving.get(key, 0) for key in keys)) if self._arriving else ticket

    def look_ahead(self) -> None:
        """Only while the steps that fill the idle pages have all been launched."""
        if self._pool.turnover - self._looked > self._ahead // 4:
            self._looked = self._pool.turnover
            self._spill(self._pool.next_evicted(self._ahead))

    def reset(self) -> None:
        self.slots.forget_keys()
        self._leaving.clear()

    def _spill(self, pages: list[Keyed]) -> None:
        """Copy out those that the host lacks. If it has no room for all, the last: they are nearer a prefix's start."""
        lacking = [(page, key) for page, key in pages if not self.slots.promote(key)]
        if not (lacking := lacking[max(len(lacking) - self.slots.available, 0) :]):
            return
        sources, slots = [page for page, _ in lacking], [self.slots.take() for _ in lacking]
        ticket = self._order(True, sources, slots)
        for (page, key), slot in zip(lacking, slots, strict=True):
            self.slots.publish(slot, key)
            self._leaving[page] = ticket, slot
        self.spilled += len(slots)

        def done() -> None:
            for page, slot in zip(sources, slots, strict=True):
                if self._leaving.get(page) == (ticket, slot):
                    del self._leaving[page]
            self.slots.release(slots)

        self._copies.after(ticket, done)

    def _bring_back(self, pages: list[int], slots: list[int], keys: list[bytes]) -> None:
        ticket = self._order(False, pages, slots)
        self._arriving |= dict.fromkeys(keys, ticket)
        self._hold(pages[::-1], ticket)
        self.restored += len(pages)

        def done() -> None:
            for key in keys:
                if self._arriving.get(key) == ticket:
                    del self._arriving[key]
            self.slots.release(slots, soon=True)  # what the device has again is the cheapest to lose

        self._copies.after(ticket, done)

    def _hold(self, pages: list[int], ticket: int) -> None:
        self._pool.share(pages)
        self._copies.after(ticket, partial(self._pool.release, pages))
