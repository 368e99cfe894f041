"""What requests are given while the store does not answer: the versions last seen, unless known to have changed."""

import asyncio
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

    def __init__(self, store: Store) -> None:
        self.polled = True  # whether the store answered the last poll, which runs even while no request needs it
        self.stale_reads = 0  # requests given the version last seen
        self.ask_others: Callable[[str], Awaitable[int]] | None = None  # for the latest entry of an id that they know
        self._store, self._down = store, False

    @property
    def reachable(self) -> bool:
        return self.polled and not self._down

    async def head(self, id: str) -> Entry:
        store, seen = self._store, self._store.last_seen(id)
        if not self._down or seen is None:
            try:
                async with asyncio.timeout(CHECK_TIMEOUT if seen else 5 * CHECK_TIMEOUT):
                    return await store.head(id)
            except TimeoutError:
                detail = f"The store at {store.objects.location} does not answer. Check it, and repeat."
                problem = Problem("store_unreachable", detail)
            except Problem as error:
                if error.code != "store_unreachable":
                    raise
                problem = error
            if not self._down:
                log.warning("The store is unreachable: serving the versions last seen", cause=problem.detail)
            self._down = True
            if seen is None:
                raise problem
        latest = store.hear_of(id, await self.ask_others(id) if self.ask_others else 0)
        if latest > (seen := store.last_seen(id) or seen).number:
            detail = f"Adapter {id!r} has changed, and this replica cannot reach the store at {store.objects.location}."
            raise Problem("store_unreachable", f"{detail} Ask another replica, or check the store.")
        self.stale_reads += 1
        return seen

    async def probe(self) -> None:
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                if self._down and await self._store.objects.read(MARKER):
                    log.info("The store is reachable again", stale_reads=self.stale_reads)
                    self._down = False
