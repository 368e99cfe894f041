"""Whose replies each of the engine's memories holds, and when it must go. The engine knows them only by number."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from loramux.app.common.errors import Problem
from loramux.app.common.messages import MEMORY_BYTES, ForgetMemory, OpenMemory
from loramux.app.engine.client import EngineClient
from loramux.app.registry.store.records import Entry
from loramux.app.registry.store.store import Store
from loramux.app.registry.tasks import Tasks

MOST_SKIPPED = 32  # entries of an id's log that are read to rule out a delete. After more, its memories go


class MemoryName(NamedTuple):
    """Requests share a memory only if all of this is equal. It has no version, tag or weight."""

    tenant: str
    salt: str
    ids: frozenset[str]  # none for the base, and several for a mix
    vocab_size: int  # so that it never guesses a token which the version lacks


@dataclass
class Remembered:
    """An id that has memories."""

    entry: int  # the latest of its log that has been seen
    names: set[MemoryName] = field(default_factory=set)
    checks: set[asyncio.Task[None]] = field(default_factory=set)  # of entries that were skipped


class ReplyMemories:
    """Opens and forgets the memories of --speculate.

    All have one size, and each tenant may have an equal number. So what a request says takes room only from its own
    memory, and a new memory only from its own tenant's.
    """

    def __init__(self, budget: int, store: Store, engine: EngineClient, tasks: Tasks) -> None:
        self.by_id: dict[str, Remembered] = {}
        self._total = self._share = budget // MEMORY_BYTES
        self._store, self._engine, self._tasks = store, engine, tasks
        self._tenants: dict[str, OrderedDict[MemoryName, int]] = {}  # their numbers, the least recently used first
        self._numbers = itertools.count()

    def divide_among(self, tenants: Collection[str]) -> None:
        """Each gets at least one memory, and those of all other tenants go."""
        self._share = max(self._total // len(tenants), 1)
        for tenant in self._tenants:
            self._trim(tenant, self._share if tenant in tenants else 0)
        self._tenants = {tenant: self._tenants.get(tenant, OrderedDict()) for tenant in tenants}

    async def open(self, tenant: str, salt: str, versions: list[tuple[str, int]], vocab_size: int) -> int | None:
        """A request's memory. It gets none if one of its versions, or its tenant, has gone since it was admitted."""
        while checks := [check for id, _ in versions if id in self.by_id for check in self.by_id[id].checks]:
            await asyncio.wait(checks)
        heads = {id: self._store.last_seen(id) or Entry(id=id) for id, _ in versions}
        served = all(heads[id].content and version in heads[id].kept for id, version in versions)
        if not served or (own := self._tenants.get(tenant)) is None:
            return None
        if (name := MemoryName(tenant, salt, frozenset(heads), vocab_size)) not in own:
            self._trim(tenant, self._share - 1)
            own[name] = next(self._numbers)
            self._engine.send(OpenMemory(own[name]))
            for id, head in heads.items():
                self.by_id.setdefault(id, Remembered(head.number)).names.add(name)
        own.move_to_end(name)
        return own[name]

    def follow(self, head: Entry) -> None:
        """Forget an id that is deleted or unloaded, even if another replica has registered it again since."""
        if not (known := self.by_id.get(head.id)):
            return
        skipped, known.entry = range(known.entry + 1, head.number), head.number
        if not head.content or len(skipped) > MOST_SKIPPED:
            self._forget_all(known)
        elif skipped:
            known.checks.add(check := self._tasks.spawn(self._check(head.id, skipped, known)))
            check.add_done_callback(known.checks.remove)

    async def _check(self, id: str, numbers: range, known: Remembered) -> None:
        try:
            entries = await asyncio.gather(*(self._store.written(id, number) for number in numbers))
        except Problem:  # any of them may have been a delete
            return self._forget_all(known)
        if not all(entry.content for entry in entries):
            self._forget_all(known)

    def _trim(self, tenant: str, count: int) -> None:
        own = self._tenants[tenant]
        while len(own) > count:
            self._forget(next(iter(own)))

    def _forget_all(self, known: Remembered) -> None:
        for name in list(known.names):
            self._forget(name)

    def _forget(self, name: MemoryName) -> None:
        self._engine.send(ForgetMemory(self._tenants[name.tenant].pop(name)))
        for id in name.ids:
            self.by_id[id].names.remove(name)
            if not self.by_id[id].names:
                del self.by_id[id]
