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
from loramux.app.registry.packer.client import Packer
from loramux.lora.memory.extents import Extents, aligned

Parts = list[tuple[Path, float]]
OpenParts = Callable[[], AbstractAsyncContextManager[Parts]]

PARALLEL_LOADS = 24  # below the packer's threads; many, because a DoRA load takes seconds
PATIENCE = 0.5  # seconds that a load waits before it holds back requests for other adapters


def default_budget() -> int:
    """A quarter of the memory that is free, or that the container allows, up to 16 GiB."""
    return min(free_memory() // 4, 16 << 30) >> 21 << 21


@dataclass(eq=False)
class Copy:
    """An adapter that is in the arena, or on its way."""

    key: str
    size: int = 0
    offset: int | None = None
    holds: int = 0
    pins: int = 0  # those of the holds that will not end soon
    ready: bool = False
    unwanted: bool = False  # goes once nothing holds it
    loading: asyncio.Task[None] | None = None
    versions: set[tuple[str, int]] = field(default_factory=set)  # those that it was last asked for as

    @property
    def adapter(self) -> HostAdapter:
        assert self.offset is not None
        return HostAdapter(self.key, self.offset, self.size)


@dataclass
class _Waiter:
    copy: Copy
    turn: asyncio.Future[None]
    insists: bool = False


class HostTier:
    def __init__(
        self, size: int, packer: Packer, max_wait: float, check: Callable[[int], None], on_gone: Callable[[Copy], None]
    ) -> None:
        """`check` may refuse a packed size; `on_gone` hears of each copy that leaves."""
        self.extents = Extents(size)
        self.copies: dict[str, Copy] = {}
        self.loads = self.evictions = 0
        self._packer, self._max_wait, self._check, self._on_gone = packer, max_wait, check, on_gone
        self._idle: OrderedDict[Copy, None] = OrderedDict()  # least recently used first
        self._line: deque[_Waiter] = deque()
        self._loaders = asyncio.Semaphore(PARALLEL_LOADS)
        self._loads: set[asyncio.Task[None]] = set()
        self._draining: set[str] = set()
        self._drained = asyncio.Event()

    async def hold(self, key: str, open_parts: OpenParts) -> Copy:
        """Return the copy, packing it first if need be. It stays until `release`."""
        if key in self._draining:
            await self._drained.wait()  # no longer than the wait of the load that it yields to
        copy = self.copies.get(key) or self._begin(Copy(key), open_parts)
        return await self._join(copy)

    async def hold_if_room(self, key: str, open_parts: OpenParts, size: int) -> Copy | None:
        """As `hold`, but never waits for room."""
        copy = self.copies.get(key)
        if copy is None:
            copy = Copy(key, size)
            if self._line or not self._place(copy):
                return None
            self._begin(copy, open_parts)
        return None if copy.offset is None else await self._join(copy)

    def release(self, copy: Copy) -> None:
        copy.holds -= 1
        if copy.holds:
            return
        if copy.offset is None:
            self._remove(copy)
        elif copy.ready and not copy.loading:  # otherwise the packer may be writing, and `_load` sees to it
            self._rest(copy)
        self._advance()

    def discard(self, copy: Copy) -> None:
        """Free the copy's memory as soon as nothing holds it."""
        copy.unwanted = True
        if copy in self._idle:
            self._remove(copy)
            self._advance()

    async def close(self) -> None:
        for load in self._loads:
            load.cancel()
        await asyncio.gather(*self._loads, return_exceptions=True)

    def _begin(self, copy: Copy, open_parts: OpenParts) -> Copy:
        self.copies[copy.key] = copy
        copy.loading = asyncio.create_task(self._load(copy, open_parts))
        self._loads.add(copy.loading)
        copy.loading.add_done_callback(self._loaded)
        return copy

    def _loaded(self, load: asyncio.Task[None]) -> None:
        self._loads.remove(load)
        if not load.cancelled():
            load.exception()  # it went to those who wait, and there may be none

    async def _join(self, copy: Copy) -> Copy:
        copy.holds += 1
        self._idle.pop(copy, None)
        try:
            if copy.loading:
                await asyncio.shield(copy.loading)
        except BaseException:
            self.release(copy)
            raise
        return copy

    async def _load(self, copy: Copy, open_parts: OpenParts) -> None:
        deadline = asyncio.get_running_loop().time() + self._max_wait
        try:
            async with AsyncExitStack() as stack:
                if copy.offset is None:
                    async with self._waiting(deadline):
                        await stack.enter_async_context(self._loaders)
                if not copy.holds and copy.offset is None:  # every request for it has been cancelled
                    return
                parts = await stack.enter_async_context(open_parts())
                if copy.offset is None:
                    copy.size = await self._packer.measure(parts)
                    self._check(copy.size)
                    async with self._waiting(deadline):
                        await self._room(copy)
                if copy.offset is not None:
                    await self._packer.pack(parts, copy.offset, copy.size)
                    copy.ready = True
                    self.loads += 1
        except BaseException:
            copy.ready = False
            raise
        finally:
            copy.loading = None
            if not copy.ready:
                self._remove(copy)
            elif not copy.holds:
                self._rest(copy)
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

    async def _room(self, copy: Copy) -> None:
        """Wait in line until the copy is placed, or no longer wanted."""
        loop = asyncio.get_running_loop()
        waiter = _Waiter(copy, loop.create_future())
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
            elif not waiter.copy.holds or self._place(waiter.copy):
                waiter.turn.set_result(None)
            elif (way := self._cheapest_way(waiter.copy.size)) is None:
                detail = (
                    f"Pinned adapters leave no room in host memory for this one's {waiter.copy.size:,} bytes. "
                    "Unpin some, or raise --host-adapter-memory."
                )
                waiter.turn.set_exception(Problem("host_memory_pinned", detail))
            else:
                if waiter.insists and not self._draining:  # chosen once, or the choice could move for ever
                    self._draining = {copy.key for copy in way}
                return
            self._line.popleft()
            if self._draining:
                self._drained.set()
                self._draining, self._drained = set(), asyncio.Event()

    def _place(self, copy: Copy) -> bool:
        """Take an extent, evicting idle copies for it."""
        while self._idle and self.extents.size - self.extents.used < aligned(copy.size):
            self._remove(next(iter(self._idle)))
        copy.offset = self.extents.take(copy.size)
        if copy.offset is None and self._idle:  # the free bytes are scattered
            way = self._cheapest_way(copy.size)
            if way is not None and all(other in self._idle for other in way):
                for other in way:
                    self._remove(other)
                copy.offset = self.extents.take(copy.size)
        return copy.offset is not None

    def _cheapest_way(self, size: int) -> list[Copy] | None:
        """The neighbours whose going opens a hole of this size: idle and old ones first, pinned ones never."""
        placed = sorted((copy for copy in self.copies.values() if copy.offset is not None), key=_start)
        recency = {copy: rank for rank, copy in enumerate(self._idle, 1)}
        busy = len(recency) ** 2 + 1
        total = [0, *accumulate(recency.get(copy) or busy * max(copy.holds, 1) for copy in placed)]
        pinned = [0, *accumulate(copy.pins for copy in placed)]
        ends = [*map(_start, placed), self.extents.size]
        ways = []
        for first, start in enumerate([0, *(_start(copy) + aligned(copy.size) for copy in placed)]):
            last = bisect_left(ends, start + aligned(size))
            if last < len(ends) and pinned[last] == pinned[first]:
                ways.append((total[last] - total[first], first, last))
        return placed[slice(*min(ways)[1:])] if ways else None

    def _rest(self, copy: Copy) -> None:
        if copy.unwanted:
            self._remove(copy)
        else:
            self._idle[copy] = None

    def _remove(self, copy: Copy) -> None:
        if self.copies.get(copy.key) is not copy:
            return
        del self.copies[copy.key]
        self._idle.pop(copy, None)
        if copy.offset is not None:
            self.extents.give(copy.offset)
        if copy.ready:
            self.evictions += 1
            self._on_gone(copy)


def _start(copy: Copy) -> int:
    return copy.offset or 0
