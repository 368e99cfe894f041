"""Which versions this replica has in memory: the host tier, seen by id and version instead of by content."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Literal, TypeVar

from loramux.app.common.errors import Problem
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.host_tier import MIX, HostEntry, HostTier, Parts
from loramux.app.registry.packer.with_engine import PackerWithEngine
from loramux.app.registry.scope import Owners
from loramux.app.registry.store.records import Content, Damage, Entry
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.version_files import checkout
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
    """The versions that are in this replica's memory. Each is a label on the host entry with its content."""

    def __init__(
        self, store: Store, engine: EngineClient, packer: PackerWithEngine, size: int, max_wait: float, owners: Owners
    ) -> None:
        self.host = HostTier(size, packer, max_wait, self.check_fits, self._gone)
        self.by_id: dict[str, set[HostEntry]] = {}
        self.device_budget: int | None = None  # known once the engine is ready
        self.on_change: Callable[[str], None] = lambda id: None
        self._store, self._engine, self.owners = store, engine, owners

    def key(self, id: str, content: Content | None) -> str:
        """Ids with equal content share a host entry, but not across tenants: a quick load would betray one."""
        assert content
        return f"{content.digest}:{owner}" if (owner := self.owners.of(id)) else content.digest

    def change_owners(self, owners: Owners) -> set[str]:
        """Returns the ids in memory that have another owner now. Each gives up its entries, and is packed anew."""
        moved = {id for id in self.by_id if owners.of(id) != self.owners.of(id)}
        self.owners = owners
        for id in moved:
            self.retire(Entry(id=id))
        return moved

    @property
    def budgets(self) -> dict[str, int]:
        """The tiers' bytes, by their flags."""
        device = {} if self.device_budget is None else {"--adapter-memory": self.device_budget}
        return {"--host-adapter-memory": self.host.extents.size} | device

    def check_fits(self, size: int) -> None:
        for flag, budget in self.budgets.items():
            if aligned(size) > budget:
                detail = f"The adapter needs {aligned(size):,} bytes of memory, and {flag} is {budget:,}. Raise {flag}."
                raise Problem("adapter_exceeds_memory", detail)

    async def hold(self, mix: Mix) -> HostEntry:
        """The packed sum of these versions, read from the store if need be. It stays until `release`."""
        if len(mix) == 1 and mix[0][1] == 1:
            key = self.key(mix[0][0].id, mix[0][0].content)
        else:
            mix = sorted(mix, key=lambda part: (self.key(part[0].id, part[0].content), part[1]))
            parts = [(self.key(entry.id, entry.content), float(weight)) for entry, weight in mix]
            key = MIX + hashlib.sha256(repr(parts).encode()).hexdigest()

        @asynccontextmanager
        async def open_parts() -> AsyncIterator[Parts]:
            async with AsyncExitStack() as stack:
                yield [(await stack.enter_async_context(checkout(self._store, e)), weight) for e, weight in mix]
            if (loaded := self.host.entries.get(key)) and loaded.ready:  # even if every request for it was cancelled
                for entry, _ in mix:
                    self.label(loaded, entry)

        packed = await _despite_others(lambda: self.host.hold(key, open_parts), mix)
        for entry, _ in mix:
            self.label(packed, entry)
        return packed

    async def hold_staged(self, id: str, content: Content, folder: Path, wait: bool) -> HostEntry | None:
        """Pack files that are not in the store yet. Without `wait`, only if there is room now."""
        key, parts = self.key(id, content), nullcontext([(folder, 1.0)])
        if wait:
            return await _despite_others(lambda: self.host.hold(key, lambda: parts), [])
        return await _despite_others(lambda: self.host.hold_if_room(key, lambda: parts, content.bytes), [])

    def release(self, packed: HostEntry) -> None:
        if not packed.versions:  # staged files that never became a version
            self.host.discard(packed)
        self.host.release(packed)

    def label(self, packed: HostEntry, entry: Entry) -> None:
        """Record that a held host entry serves this version."""
        if entry.version not in (versions := packed.versions.setdefault(entry.id, set())):
            versions.add(entry.version)
            packed.unwanted = False
            self.by_id.setdefault(entry.id, set()).add(packed)
            self.retire(self._store.last_seen(entry.id) or entry)  # it may have been deleted while it loaded

    def retire(self, head: Entry) -> None:
        """Free the memory of versions that `head` no longer serves."""
        kept = set(head.kept if head.content else ())
        for packed in list(self.by_id.get(head.id, ())):
            if (versions := packed.versions.get(head.id, set())) - kept:
                versions &= kept
                if not versions:
                    self._unlabel(packed, head.id)
                if not packed.versions or packed.is_mix:
                    self.host.discard(packed)
        if head.id in self.by_id:
            self.on_change(head.id)

    def tiers(self, id: str) -> list[tuple[int, Tier]]:
        """The fastest tier of each of an id's versions."""
        return sorted(
            (version, "device" if packed.key in self._engine.on_device else "host")
            for packed in self.by_id.get(id, ())
            if not packed.is_mix
            for version in packed.versions[id]
        )

    def _gone(self, packed: HostEntry) -> None:
        self._engine.drop(packed.key)  # a request needs the host's copy, so the device's alone would serve nothing
        for id in list(packed.versions):
            self._unlabel(packed, id)

    def _unlabel(self, packed: HostEntry, id: str) -> None:
        del packed.versions[id]
        self.by_id[id].remove(packed)
        if not self.by_id[id]:
            del self.by_id[id]
        self.on_change(id)
