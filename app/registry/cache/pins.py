"""Keeps each pinned id's current version, and those that its tags name, in host and device memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from loramux.app.common.errors import Problem
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.host_tier import HostEntry
from loramux.app.registry.cache.residents import Residents
from loramux.app.registry.store.ids import decode_id
from loramux.app.registry.store.records import Damage, Entry
from loramux.app.registry.store.store import Store
from loramux.app.registry.tasks import Locks
from loramux.lora.memory.extents import aligned

log = structlog.get_logger()

_MARK = re.compile(r"([0-9a-v]+)\.([1-9][0-9]*)")


class Pins:
    """This replica's pins. Callers hold the id's lock, but for `follow_store`, which takes it."""

    def __init__(self, store: Store, residents: Residents, engine: EngineClient) -> None:
        self.locks = Locks()  # by id
        self.held: dict[str, HostEntry] = {}  # of current versions
        self.failures: dict[str, dict[int, str]] = {}  # why this replica cannot pin versions of a pinned id
        self._tagged: dict[str, dict[int, HostEntry]] = {}  # of earlier versions
        self._store, self._residents, self._engine = store, residents, engine

    @property
    def ids(self) -> set[str]:
        return {*self.held, *self._tagged, *self.failures}

    async def pin(self, id: str, packed: HostEntry) -> None:
        """Pin an id's current version, taking over the caller's hold on it. The id must have no such pin."""
        self.held[id] = await self._pin(packed)

    def unpin(self, id: str) -> None:
        if packed := self.held.pop(id, None):
            self._unpin(packed)

    async def follow(self, head: Entry) -> None:
        """Bring one id's pins into line with its entry. Without room a version stays unpinned here, and says so."""
        await self._follow_current(head)
        await self._follow_tagged(head)

    async def follow_store(self) -> None:
        """Reads only pinned/, so that unpinned adapters add nothing to its cost. Current versions get room first."""
        marks: dict[str, dict[int, str]] = {id: {} for id in self.ids}
        for name in sorted(await self._store.objects.names("pinned")):
            if (match := _MARK.fullmatch(name)) and (id := decode_id(match[1])):
                marks.setdefault(id, {})[int(match[2])] = name
        heads = []
        for id, names in marks.items():
            async with self.locks[id]:
                try:
                    heads.append(head := await self._store.head(id))
                except Damage as damage:
                    log.warning("Cannot pin an adapter on this replica", id=id, cause=damage.detail)
                    continue
                await self._follow_current(head)
            for number, name in names.items():
                if number <= head.number and number != head.pinned_at:  # a later one is a writer's, under way
                    await self._store.make_durable(head)
                    await self._store.objects.remove(f"pinned/{name}")
        for head in heads:
            async with self.locks[head.id]:
                await self._follow_tagged(self._store.last_seen(head.id) or head)

    async def _follow_current(self, head: Entry) -> None:
        """It also frees the room of tagged versions that are no longer wanted."""
        id, tagged = head.id, self._tagged.pop(head.id, {})
        for version in tagged.keys() - head.pinned:
            self._unpin(tagged.pop(version))
        if tagged:
            self._tagged[id] = tagged
        if failures := {version: why for version, why in self.failures.pop(id, {}).items() if version in head.pinned}:
            self.failures[id] = failures
        if not (head.pinned_at and self._serves(self.held.get(id), head)):
            self.unpin(id)
        if head.pinned_at:
            with self._noting(id, head.version):
                if id not in self.held:
                    await self.pin(id, await self._residents.hold([(head, 1.0)]))

    async def _follow_tagged(self, head: Entry) -> None:
        for version in head.pinned[1:]:
            with self._noting(head.id, version):
                entry = await self._store.version(head, version)
                if not self._serves(packed := self._tagged.get(head.id, {}).get(version), entry):
                    if packed:
                        self._unpin(self._tagged[head.id].pop(version))
                    self._check_share(entry)
                    packed = await self._pin(await self._residents.hold([(entry, 1.0)]))
                    self._tagged.setdefault(head.id, {})[version] = packed

    def _serves(self, packed: HostEntry | None, entry: Entry) -> bool:
        """Whether it has this version's content, for the id's present owner. If so, it is labelled with it."""
        if not (packed and packed.key == self._residents.key(entry.id, entry.content)):
            return False
        self._residents.label(packed, entry)
        return True

    def _check_share(self, entry: Entry) -> None:
        """No move of a tag is refused for lack of room, so tagged versions must never take what requests need."""
        assert entry.content
        residents, tagged = self._residents, (each for own in self._tagged.values() for each in own.values())
        sizes = {packed.key: packed.size for packed in (*self.held.values(), *tagged)}
        if (key := residents.key(entry.id, entry.content)) not in sizes:
            total = sum(map(aligned, (sizes | {key: entry.content.bytes}).values()))
            for flag, budget in residents.budgets.items():
                if 2 * total > budget:
                    raise Problem("no_room_to_pin", f"Pins would take over half of {flag}. Raise that, or remove tags.")

    @contextmanager
    def _noting(self, id: str, version: int) -> Iterator[None]:
        """Keep `failures` up to date with an attempt to pin this version."""
        try:
            yield
        except Problem as problem:
            if version not in (failures := self.failures.setdefault(id, {})):
                log.warning("Cannot pin an adapter on this replica", id=id, version=version, cause=problem.detail)
            failures[version] = problem.detail
        else:
            self.failures.get(id, {}).pop(version, None)

    async def _pin(self, packed: HostEntry) -> HostEntry:
        packed.pins += 1
        try:
            await self._engine.pin(packed.adapter)
        except BaseException:
            self._unpin(packed)
            raise
        return packed

    def _unpin(self, packed: HostEntry) -> None:
        packed.pins -= 1
        if not packed.pins:  # versions with the same content share one
            self._engine.unpin(packed.key)
        self._residents.release(packed)
