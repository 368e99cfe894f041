"""Keeps the current version of each pinned id in host and device memory."""

import re

import structlog

from loramux.app.common.errors import Problem
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.host_tier import HostEntry
from loramux.app.registry.cache.residents import Residents
from loramux.app.registry.store.ids import decode_id
from loramux.app.registry.store.records import Damage, Entry
from loramux.app.registry.store.store import Store
from loramux.app.registry.tasks import Locks

log = structlog.get_logger()

_MARK = re.compile(r"([0-9a-v]+)\.([1-9][0-9]*)")


class Pins:
    """This replica's pins. Callers hold the id's lock, but for `follow_store`, which takes it."""

    def __init__(self, store: Store, residents: Residents, engine: EngineClient) -> None:
        self.locks = Locks()  # by id
        self.held: dict[str, HostEntry] = {}
        self.failures: dict[str, str] = {}  # why this replica cannot pin an id that the store says is pinned
        self._store, self._residents, self._engine = store, residents, engine

    async def pin(self, id: str, packed: HostEntry) -> None:
        """Pin a host entry, taking over the caller's hold on it. The id must have no pin."""
        self.held[id] = packed
        packed.pins += 1
        try:
            await self._engine.pin(packed.adapter)
        except BaseException:
            self.unpin(id)
            raise

    def unpin(self, id: str) -> None:
        if packed := self.held.pop(id, None):
            packed.pins -= 1
            if not packed.pins:  # ids with the same content share one
                self._engine.unpin(packed.key)
            self._residents.release(packed)

    async def follow(self, head: Entry) -> None:
        """Bring one id's pin into line with its entry. Without room it stays unpinned here, and says so."""
        id, held = head.id, self.held.get(head.id)
        if held and head.pinned_at and held.key == self._residents.key(id, head.content):
            self._residents.label(held, head)
            self.failures.pop(id, None)
            return
        self.unpin(id)
        failure = self.failures.pop(id, None)
        if not head.pinned_at:
            return
        try:
            await self.pin(id, await self._residents.hold([(head, 1.0)]))
        except Problem as problem:
            self.failures[id] = problem.detail
            if failure is None:
                log.warning("Cannot pin an adapter on this replica", id=id, cause=problem.detail)

    async def follow_store(self) -> None:
        """Reads only pinned/, so that unpinned adapters add nothing to its cost."""
        marks: dict[str, dict[int, str]] = {id: {} for id in (*self.held, *self.failures)}
        for name in sorted(await self._store.objects.names("pinned")):
            if (match := _MARK.fullmatch(name)) and (id := decode_id(match[1])):
                marks.setdefault(id, {})[int(match[2])] = name
        for id, names in marks.items():
            async with self.locks[id]:
                try:
                    head = await self._store.head(id)
                except Damage as damage:
                    log.warning("Cannot pin an adapter on this replica", id=id, cause=damage.detail)
                    continue
                await self.follow(head)
            for number, name in names.items():
                if number <= head.number and number != head.pinned_at:  # a later one is a writer's, under way
                    await self._store.make_durable(head)
                    await self._store.objects.remove(f"pinned/{name}")
