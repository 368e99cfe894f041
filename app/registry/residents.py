"""Which versions this replica has in memory: the host tier, seen by id and version instead of by content."""

import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Literal

from loramux.app.engine_client import EngineClient
from loramux.app.errors import Problem
from loramux.app.packer.client import Packer
from loramux.app.registry.host_tier import Copy, HostTier, Parts
from loramux.app.registry.records import Entry
from loramux.app.registry.store import Store
from loramux.lora.extents import aligned

Tier = Literal["device", "host"]
Mix = list[tuple[Entry, float]]


def _digest(entry: Entry) -> str:
    assert entry.content
    return entry.content.digest


class Residents:
    def __init__(self, store: Store, engine: EngineClient, packer: Packer, size: int, max_wait: float) -> None:
        self.host = HostTier(size, packer, max_wait, self.check_fits, self._gone)
        self.by_id: dict[str, set[Copy]] = {}
        self.device_budget: int | None = None  # known once the engine is ready
        self.on_change: Callable[[str], None] = lambda id: None
        self._store, self._engine = store, engine

    def check_fits(self, size: int) -> None:
        for budget, flag in (self.host.extents.size, "--host-adapter-memory"), (self.device_budget, "--adapter-memory"):
            if budget is not None and aligned(size) > budget:
                detail = f"The adapter needs {aligned(size):,} bytes of memory, and {flag} is {budget:,}. Raise {flag}."
                raise Problem(422, "adapter_exceeds_memory", detail)

    async def hold(self, mix: Mix) -> Copy:
        """The packed sum of these versions, read from the store if need be. Release it through `host`."""
        if len(mix) == 1 and mix[0][1] == 1:
            key = _digest(mix[0][0])
        else:
            mix = sorted(mix, key=lambda part: (_digest(part[0]), part[1]))
            key = "mix:" + hashlib.sha256(repr([(_digest(e), float(w)) for e, w in mix]).encode()).hexdigest()

        @asynccontextmanager
        async def open_parts() -> AsyncIterator[Parts]:
            async with AsyncExitStack() as stack:
                yield [(await stack.enter_async_context(self._store.checkout(e)), weight) for e, weight in mix]
            if (loaded := self.host.copies.get(key)) and loaded.ready:  # even if every request for it was cancelled
                for entry, _ in mix:
                    self.label(loaded, entry)

        copy = await self.host.hold(key, open_parts)
        for entry, _ in mix:
            self.label(copy, entry)
        return copy

    async def hold_draft(self, digest: str, folder: Path, size: int, wait: bool) -> Copy | None:
        """Pack files that are not in the store yet. Without `wait`, only if there is room now."""
        parts = nullcontext([(folder, 1.0)])
        if wait:
            return await self.host.hold(digest, lambda: parts)
        return await self.host.hold_if_room(digest, lambda: parts, size)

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
        """Free the memory of versions that `head` no longer keeps."""
        for copy in list(self.by_id.get(head.id, ())):
            if retired := {(id, version) for id, version in copy.versions if id == head.id and version < head.oldest}:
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
