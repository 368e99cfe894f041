"""Which versions this replica has in memory: the host tier, seen by id and version instead of by content."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Literal, TypeVar

from loramux.app.common.errors import Problem
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.host_tier import Copy, HostTier, Parts
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.scope import Owners
from loramux.app.registry.store.records import Content, Entry
from loramux.app.registry.store.store import Damage, Store
from loramux.lora.memory.extents import aligned

Tier = Literal["device", "host"]
Mix = list[tuple[Entry, float]]
T = TypeVar("T")


async def _despite_others(hold: Callable[[], Awaitable[T]], own: Mix) -> T:
    """A hold may join the load of another version with the same content. If that one is damaged, it loads its own."""
    while True:
        try:
            return await hold()
        except Damage as damage:
            if any(entry.folder == damage.folder for entry, _ in own):
                raise


class Residents:
    def __init__(
        self, store: Store, engine: EngineClient, packer: Packer, size: int, max_wait: float, owners: Owners
    ) -> None:
        self.host = HostTier(size, packer, max_wait, self.check_fits, self._gone)
        self.by_id: dict[str, set[Copy]] = {}
        self.device_budget: int | None = None  # known once the engine is ready
        self.on_change: Callable[[str], None] = lambda id: None
        self._store, self._engine, self._owners = store, engine, owners

    def key(self, id: str, content: Content | None) -> str:
        """Ids with equal content share a copy, but not across tenants: a quick load would tell one what another has."""
        assert content
        return f"{content.digest}:{owner}" if (owner := self._owners.of(id)) else content.digest

    def check_fits(self, size: int) -> None:
        for budget, flag in (self.host.extents.size, "--host-adapter-memory"), (self.device_budget, "--adapter-memory"):
            if budget is not None and aligned(size) > budget:
                detail = f"The adapter needs {aligned(size):,} bytes of memory, and {flag} is {budget:,}. Raise {flag}."
                raise Problem("adapter_exceeds_memory", detail)

    async def hold(self, mix: Mix) -> Copy:
        """The packed sum of these versions, read from the store if need be. Release it through `host`."""
        if len(mix) == 1 and mix[0][1] == 1:
            key = self.key(mix[0][0].id, mix[0][0].content)
        else:
            mix = sorted(mix, key=lambda part: (self.key(part[0].id, part[0].content), part[1]))
            parts = [(self.key(entry.id, entry.content), float(weight)) for entry, weight in mix]
            key = "mix:" + hashlib.sha256(repr(parts).encode()).hexdigest()

        @asynccontextmanager
        async def open_parts() -> AsyncIterator[Parts]:
            async with AsyncExitStack() as stack:
                yield [(await stack.enter_async_context(self._store.checkout(e)), weight) for e, weight in mix]
            if (loaded := self.host.copies.get(key)) and loaded.ready:  # even if every request for it was cancelled
                for entry, _ in mix:
                    self.label(loaded, entry)

        copy = await _despite_others(lambda: self.host.hold(key, open_parts), mix)
        for entry, _ in mix:
            self.label(copy, entry)
        return copy

    async def hold_draft(self, id: str, content: Content, folder: Path, wait: bool) -> Copy | None:
        """Pack files that are not in the store yet. Without `wait`, only if there is room now."""
        key, parts = self.key(id, content), nullcontext([(folder, 1.0)])
        if wait:
            return await _despite_others(lambda: self.host.hold(key, lambda: parts), [])
        return await _despite_others(lambda: self.host.hold_if_room(key, lambda: parts, content.bytes), [])

    def release_draft(self, copy: Copy) -> None:
        if not copy.versions:  # it never became one
            self.host.discard(copy)
        self.host.release(copy)

    def label(self, copy: Copy, entry: Entry) -> None:
        """Record that a held copy serves this version."""
        if (entry.id, entry.version) in copy.versions:
            return
        copy.versions.add((entry.id, entry.version))
        copy.unwanted = False
        self.by_id.setdefault(entry.id, set()).add(copy)
        self.retire(self._store.last_seen(entry.id) or entry)  # it may have been deleted while it loaded

    def retire(self, head: Entry) -> None:
        """Free the memory of versions that `head` no longer serves."""
        kept = set(head.kept if head.content else ())
        for copy in list(self.by_id.get(head.id, ())):
            if retired := {(id, version) for id, version in copy.versions if id == head.id and version not in kept}:
                self._unlabel(copy, retired)
                if not copy.versions or copy.key.startswith("mix:"):
                    self.host.discard(copy)
        if head.id in self.by_id:
            self.on_change(head.id)

    def tiers(self, id: str) -> list[tuple[int, Tier]]:
        """The fastest tier of each of an id's versions."""
        return sorted(
            (version, "device" if copy.key in self._engine.on_device else "host")
            for copy in self.by_id.get(id, ())
            if not copy.key.startswith("mix:")
            for owner, version in copy.versions
            if owner == id
        )

    def _gone(self, copy: Copy) -> None:
        self._engine.drop(copy.key)  # a request needs the host's copy, so the device's alone would serve nothing
        self._unlabel(copy, set(copy.versions))

    def _unlabel(self, copy: Copy, versions: set[tuple[str, int]]) -> None:
        copy.versions -= versions
        for id in {id for id, _ in versions} - {id for id, _ in copy.versions}:
            self.by_id[id].remove(copy)
            if not self.by_id[id]:
                del self.by_id[id]
            self.on_change(id)
