"""The host tier: packed adapters in the shared arena, evicted least recently used first.

Loads get room in the order that they ask. When the first in line has waited a while, the adapters in its way
take no new requests until it has had its turn, so that busy adapters cannot keep a rare or large one out.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from loramux.app.common.errors import Problem
from loramux.app.common.free_memory import free_memory
from loramux.app.common.messages import HostAdapter
from loramux.app.registry.packer.with_engine import PackerWithEngine
from loramux.app.registry.tasks import Tasks
from loramux.lora.memory.extents import Extents, aligned

Parts = list[tuple[Path, float]]
OpenParts = Callable[[], AbstractAsyncContextManager[Parts]]

MIX = "mix:"  # starts the key of a weighted sum of adapters
PARALLEL_LOADS = 24  # below the packer's threads; many, because a DoRA load can take seconds
PATIENCE = 0.5  # seconds that a load waits before it holds back requests for other adapters


def default_budget() -> int:
    """A quarter of the memory that is free, or that the container allows, up to 16 GiB."""
    return min(free_memory() // 4, 16 << 30) >> 21 << 21


@dataclass(eq=False)
class HostEntry:
    """A packed adapter, or mix of adapters, that is in the host's arena or on its way."""

    key: str
    size: int = 0
    offset: int | None = None
    holds: int = 0
    pins: int = 0  # those of the holds that will not end soon
    ready: bool = False
    unwanted: bool = False  # goes once nothing holds it
    loading: asyncio.Task[None] | None = None
    versions: dict[str, set[int]] = field(default_factory=dict)  # those that it serves, by id

    @property
    def is_mix(self) -> bool:
        return self.key.startswith(MIX)

    @property
    def adapter(self) -> HostAdapter:
        assert self.offset is not None
        return HostAdapter(self.key, self.offset, self.size)


@dataclass
class _Waiter:
    entry: HostEntry
    turn: asyncio.Future[None]
    insists: bool = False


class HostTier:
    """An LRU cache of host entries, by content. An entry that is held is never evicted."""

    def __init__(
        self,
        size: int,
        packer: PackerWithEngine,
        max_wait: float,
        check: Callable[[int], None],
        on_gone: Callable[[HostEntry], None],
    ) -> None:
        """`check` may refuse a packed size; `on_gone` hears of each entry that leaves."""
        self.extents = Extents(size)
        self.entries: dict[str, HostEntry] = {}
        self.loads = self.evictions = 0
        self._packer, self._max_wait, self._check, self._on_gone = packer, max_wait, check, on_gone
        self._idle: OrderedDict[HostEntry, None] = OrderedDict()  # least recently used first
        self._line: deque[_Waiter] = deque()
        self._loaders = asyncio.Semaphore(PARALLEL_LOADS)
        self.tasks = Tasks()
        self._draining: set[str] = set()
        self._drained = asyncio.Event()

    async def hold(self, key: str, open_parts: OpenParts) -> HostEntry:
        """Return the entry, packing it first if need be. It stays until `release`."""
        if key in self._draining:
            await self._drained.wait()  # no longer than the wait of the load that it yields to
        entry = self.entries.get(key) or self._begin(HostEntry(key), open_parts)
        return await self._join(entry)

    async def hold_if_room(self, key: str, open_parts: OpenParts, size: int) -> HostEntry | None:
        """As `hold`, but never waits for room."""
        entry = self.entries.get(key)
        if entry is None:
            entry = HostEntry(key, size)
            if self._line or not self._place(entry):
                return None
            self._begin(entry, open_parts)
        return None if entry.offset is None else await self._join(entry)

    def release(self, entry: HostEntry) -> None:
        entry.holds -= 1
        if entry.holds:
            return
        if entry.offset is None:
            self._remove(entry)
        elif entry.ready and not entry.loading:  # otherwise the packer may be writing, and `_load` sees to it
            self._rest(entry)
        self._advance()

    def discard(self, entry: HostEntry) -> None:
        """Free the entry's memory as soon as nothing holds it."""
        entry.unwanted = True
        if entry in self._idle:
            self._remove(entry)
            self._advance()

    def _begin(self, entry: HostEntry, open_parts: OpenParts) -> HostEntry:
        self.entries[entry.key] = entry
        entry.loading = self.tasks.spawn(self._load(entry, open_parts))
        return entry

    async def _join(self, entry: HostEntry) -> HostEntry:
        entry.holds += 1
        self._idle.pop(entry, None)
        try:
            if entry.loading:
                await asyncio.shield(entry.loading)
        except BaseException:
            self.release(entry)
            raise
        return entry

    async def _load(self, entry: HostEntry, open_parts: OpenParts) -> None:
        deadline = asyncio.get_running_loop().time() + self._max_wait
        try:
            async with AsyncExitStack() as stack:
                if entry.offset is None:
                    async with self._waiting(deadline):
                        await stack.enter_async_context(self._loaders)
                if not entry.holds and entry.offset is None:  # every request for it has been cancelled
                    return
                parts = await stack.enter_async_context(open_parts())
                if entry.offset is None:
                    entry.size = await self._packer.measure(parts)
                    self._check(entry.size)
                    async with self._waiting(deadline):
                        await self._room(entry)
                if entry.offset is not None:
                    await self._packer.pack(parts, entry.offset, entry.size)
                    entry.ready = True
                    self.loads += 1
        except BaseException:
            entry.ready = False
            raise
        finally:
            entry.loading = None
            if not entry.ready:
                self._remove(entry)
            elif not entry.holds:
                self._rest(entry)
            self._advance()

    @asynccontextmanager
    async def _waiting(self, deadline: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(deadline):
                yield
        except TimeoutError:
            raise Problem(
                "host_memory_busy",
                f"The adapter waited {self._max_wait:g} s for room in host memory, which adapters in use fill. "
                "Try again, or raise --host-adapter-memory.",
            ) from None

    async def _room(self, entry: HostEntry) -> None:
        """Wait in line until the entry is placed, or no longer wanted."""
        loop = asyncio.get_running_loop()
        waiter = _Waiter(entry, loop.create_future())
        self._line.append(waiter)
        patience = loop.call_later(PATIENCE, self._insist, waiter)
        self._advance()
        try:
            await waiter.turn
        finally:
            patience.cancel()

    def _insist(self, waiter: _Waiter) -> None:
        waiter.insists = True
        self._advance()

    def _advance(self) -> None:
        """Give room to the loads at the front of the line."""
        while self._line:
            waiter = self._line[0]
            if waiter.turn.done():  # its time ran out
                pass
            elif not waiter.entry.holds or self._place(waiter.entry):
                waiter.turn.set_result(None)
            elif (way := self._cheapest_way(waiter.entry.size)) is None:
                detail = (
                    f"Pinned adapters leave no room in host memory for this one's {waiter.entry.size:,} bytes. "
                    "Unpin some, or raise --host-adapter-memory."
                )
                waiter.turn.set_exception(Problem("host_memory_pinned", detail))
            else:
                if waiter.insists and not self._draining:  # chosen once, or the choice could move for ever
                    self._draining = {entry.key for entry in way}
                return
            self._line.popleft()
            if self._draining:
                self._drained.set()
                self._draining, self._drained = set(), asyncio.Event()

    def _place(self, entry: HostEntry) -> bool:
        """Take an extent, evicting idle entries for it."""
        while self._idle and self.extents.size - self.extents.used < aligned(entry.size):
            self._remove(next(iter(self._idle)))
        entry.offset = self.extents.take(entry.size)
        if entry.offset is None and self._idle:  # the free bytes are scattered
            way = self._cheapest_way(entry.size)
            if way is not None and all(other in self._idle for other in way):
                for other in way:
                    self._remove(other)
                entry.offset = self.extents.take(entry.size)
        return entry.offset is not None

    def _cheapest_way(self, size: int) -> list[HostEntry] | None:
        """The neighbours whose going opens a hole of this size: idle and old ones first, pinned ones never."""
        placed = sorted((entry for entry in self.entries.values() if entry.offset is not None), key=_start)
        recency = {entry: place for place, entry in enumerate(self._idle, 1)}
        busy = len(recency) ** 2 + 1
        total = [0, *accumulate(recency.get(entry) or busy * max(entry.holds, 1) for entry in placed)]
        pinned = [0, *accumulate(entry.pins for entry in placed)]
        ends = [*map(_start, placed), self.extents.size]
        ways = []
        for first, start in enumerate([0, *(_start(entry) + aligned(entry.size) for entry in placed)]):
            last = bisect_left(ends, start + aligned(size))
            if last < len(ends) and pinned[last] == pinned[first]:
                ways.append((total[last] - total[first], first, last))
        return placed[slice(*min(ways)[1:])] if ways else None

    def _rest(self, entry: HostEntry) -> None:
        if entry.unwanted:
            self._remove(entry)
        else:
            self._idle[entry] = None

    def _remove(self, entry: HostEntry) -> None:
        if self.entries.get(entry.key) is not entry:
            return
        del self.entries[entry.key]
        self._idle.pop(entry, None)
        if entry.offset is not None:
            self.extents.give(entry.offset)
        if entry.ready:
            self.evictions += 1
            self._on_gone(entry)


def _start(entry: HostEntry) -> int:
    return entry.offset or 0
