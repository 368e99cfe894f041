"""What requests are given while the store does not answer: the versions last seen, while those can be trusted."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from loramux.app.common.errors import Problem
from loramux.app.registry.store.records import MARKER, Entry
from loramux.app.registry.store.store import Store

log = structlog.get_logger()

CHECK_TIMEOUT = 2.0  # seconds that a request waits for the store before it takes the version last seen


class Outages:
    """Reads heads for requests. In an outage only the first ones wait, and `probe` finds its end."""

    def __init__(self, store: Store, max_stale: float) -> None:
        self.polled = True  # whether the store answered the last poll, which runs even while no request needs it
        self.stale_reads = 0  # requests given the version last seen
        self.ask_others: Callable[[str], Awaitable[int]] | None = None  # for an id's latest entry; 0 if unknown
        self._store, self._max_stale, self._down = store, max_stale, False

    @property
    def reachable(self) -> bool:
        return self.polled and not self._down

    async def head(self, id: str) -> Entry:
        store = self._store
        if self._down and (seen := await self._trusted(id)):
            return seen
        may_do_without = store.last_seen(id) and (self.ask_others or self._is_recent(id))
        try:
            async with asyncio.timeout(CHECK_TIMEOUT if may_do_without else 5 * CHECK_TIMEOUT):
                return await store.head(id)
        except TimeoutError:
            detail = f"The store at {store.objects.location} does not answer. Check it, and repeat."
            problem = Problem("store_unreachable", detail)
        except Problem as error:
            if error.code != "store_unreachable":
                raise
            problem = error
        if not self._down:
            log.warning("The store is unreachable", cause=problem.detail)
        self._down = True
        if seen := await self._trusted(id):
            return seen
        raise problem

    def _is_recent(self, id: str) -> bool:
        return time.monotonic() - self._store.checked_at.get(id, -math.inf) < self._max_stale

    async def _trusted(self, id: str) -> Entry | None:
        """The entry last seen, if the other replicas know of none later, or the store said so a short while ago."""
        store = self._store
        told = await self.ask_others(id) if self.ask_others and store.last_seen(id) else 0
        if (seen := store.last_seen(id)) is None:
            return None
        if store.hear_of(id, told) > seen.number:
            detail = f"Adapter {id!r} has changed, and this replica cannot reach the store at {store.objects.location}."
            raise Problem("store_unreachable", f"{detail} Ask another replica, or check the store.")
        if not (told or self._is_recent(id)):
            return None
        self.stale_reads += 1
        return seen

    async def probe(self) -> None:
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                if self._down and await self._store.objects.read(MARKER):
                    log.info("The store is reachable again", stale_reads=self.stale_reads)
                    self._down = False
