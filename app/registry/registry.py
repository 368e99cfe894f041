"""Adapters by name: what the routes call to change them, and what a request calls to use one."""

import asyncio
import os
import socket
from collections import ChainMap
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import asdict

from loramux.app.common.errors import Problem
from loramux.app.common.files import resolve_folder
from loramux.app.common.keys import Key
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.pins import Pins
from loramux.app.registry.cache.reply_memories import ReplyMemories
from loramux.app.registry.cache.residency import Residency, ResidencyMap
from loramux.app.registry.cache.residents import Residents, Tier
from loramux.app.registry.changes import Change, IfMatch, Origin
from loramux.app.registry.export import Exports
from loramux.app.registry.leases import Leases
from loramux.app.registry.metadata import NO_EDITS, Edits, has_labels
from loramux.app.registry.packer.base_form import BaseForm
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.packer.with_engine import PackerWithEngine, takes_resident_norms
from loramux.app.registry.scope import EVERYTHING, Owners, Scope
from loramux.app.registry.sources.fetch import Sources
from loramux.app.registry.sources.upload import receive_upload
from loramux.app.registry.store.base_identity import default_store, identify_base
from loramux.app.registry.store.base_samples import Samples
from loramux.app.registry.store.ids import check_id, parse_reference
from loramux.app.registry.store.objects import open_objects
from loramux.app.registry.store.outages import Outages
from loramux.app.registry.store.ownership import claim_store
from loramux.app.registry.store.records import Damage, Entry
from loramux.app.registry.store.retention import set_retention
from loramux.app.registry.store.staging import StagedUpload
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.sweeper import sweep
from loramux.app.registry.store.version_files import copy_out
from loramux.app.registry.tasks import Tasks
from loramux.app.registry.versions import kept_version, main_version, served_version, spell_versions, tag_weights
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord, Unloaded, record_of, version_of
from loramux.app.registry.writer import Outcome, RegistryWriter

log = structlog.get_logger()

POLL = 5.0  # seconds between looks at other replicas' pins and deletes
PROBE = 0.25  # seconds between looks at a store that is unreachable


def _owners(keys: dict[str, Key]) -> Owners:
    return Owners(prefix for key in keys.values() for prefix in key.prefixes or ())


class Registry:
    """The adapters of one replica, by id. It owns the store, the packer and the host tier, and keeps them up."""

    def __init__(self, settings: Settings, arena_fd: int, engine: EngineClient, packer: Packer | None = None) -> None:
        self._settings, self._engine = settings, engine
        folder, impl = Path(settings.engine.model_folder), settings.engine.model_impl
        self._base = identify_base(folder, settings.model, impl)
        self._base_form = BaseForm(folder, settings.model, settings.engine.quantize, impl)
        self._sources = Sources(settings.adapter_roots, settings.max_adapter_bytes)
        self._packer = packer or Packer(settings.engine, settings.model, arena_fd)
        self._tasks = Tasks()
        self.replica = f"{socket.gethostname()}:{settings.port}:{os.getpid()}"
        self.residency: ResidencyMap | None = None
        self.store = Store(open_objects(settings.store or default_store(self._base)), self._changed)
        self.outages = Outages(self.store, settings.max_stale)
        size, wait = os.fstat(arena_fd).st_size, settings.engine.max_queue_wait
        packing = PackerWithEngine(self._packer, engine, takes_resident_norms(settings.engine))
        self.residents = Residents(self.store, engine, packing, size, wait, _owners(settings.keys))
        remembers = settings.engine.speculate and settings.speculate_memory
        self.memories = ReplyMemories(settings.speculate_memory, self.store, engine, self._tasks) if remembers else None
        self._pins = Pins(self.store, self.residents, engine)
        self._writer = RegistryWriter(self.store, self._packer, self.residents, self._pins)
        self._leases = Leases(settings, self.store, self.outages, self.residents, self._fetch)
        self.lease = self._leases.lease
        self.export = Exports(self.store).open

    async def start(self) -> None:
        settings, grace = self._settings, self._settings.sweep_after
        await self._packer.start()
        self.store.uid = await claim_store(self.store.objects, self._base, await self._sample_base())
        if settings.keep_versions:
            await set_retention(self.store.objects, settings.keep_versions)
        log.info("Opened the store", store=self.store.objects.location)
        for root in filter(None, (*settings.adapter_roots, settings.adapter_fallback)):
            if "://" not in root and not await asyncio.to_thread(os.path.isdir, resolve_folder(root)):
                log.warning("An --adapter-root or --adapter-fallback is not a folder", path=root)  # it may come later
        if settings.redis_url:
            self.residency = ResidencyMap(settings.redis_url, self.store, self.replica, self.residents, self._engine)
            self.outages.ask_others = self.residency.latest_entry
            self._tasks.spawn(self.residency.run())
        self.residents.device_budget = (await self._engine.ready()).adapter_memory
        await self._pins.follow_store()
        for id, source in settings.adapters:
            await self._register_flag(id, source)
        self._tasks.spawn(_repeat(PROBE, self.outages.probe))
        self._tasks.spawn(_repeat(min(POLL, grace / 2), self._follow_store))
        watched = ChainMap[str, Any](self.residents.by_id, self.memories.by_id if self.memories else {})
        self._tasks.spawn(_repeat(min(POLL, grace / 2), lambda: sweep(self.store, grace, watched)))

    async def _sample_base(self) -> Samples:
        try:
            return await self._packer.sample_base(Path(self._settings.engine.model_folder))
        except Problem:
            await self._engine.ready()  # if the model is at fault, the engine says why
            raise

    async def _register_flag(self, id: str, source: str) -> None:
        anywhere = Sources(None, self._settings.max_adapter_bytes)
        try:
            before, after = await self._fetch(Change(id, origin="flag"), source, anywhere)
        except Damage as damage:  # which is no reason to serve none of the others
            log.warning("Cannot register an adapter", id=id, cause=damage.detail)
        except Problem as problem:
            raise Problem(problem.code, f"--adapter {id}={source}: {problem}") from problem
        else:
            if after.version != before.version:
                log.info("Registered an adapter", id=id, version=after.version)
            else:
                served = after.version if after.content else None
                log.info("Left an adapter as it is: its content was registered before", id=id, version=served)

    async def close(self) -> None:
        for tasks in self._leases.tasks, self._tasks, self.residents.host.tasks:
            await tasks.close()
        if self.residency:
            await self.residency.close()
        await self._packer.close()
        await asyncio.to_thread(self.store.objects.close)

    async def put(
        self,
        id: str,
        source: str,
        pinned: bool | None = None,
        if_match: IfMatch = None,
        scope: Scope = EVERYTHING,
        create_only: bool = False,
        origin: Origin = "put",
        edits: Edits = NO_EDITS,
    ) -> tuple[AdapterRecord, bool]:
        """Returns the current version's record, and whether the id is new."""
        sources = self._sources
        if scope.roots is not None:
            sources = await asyncio.to_thread(Sources, scope.roots, self._settings.max_adapter_bytes, confined=True)
        change = Change(id, pinned, if_match, scope, create_only, origin, edits=edits)
        return self._reply(await self._fetch(change, source, sources))

    async def upload(
        self,
        id: str,
        body: AsyncIterable[bytes],
        boundary: str,
        if_match: IfMatch = None,
        scope: Scope = EVERYTHING,
        create_only: bool = False,
    ) -> tuple[AdapterRecord, bool]:
        change = Change(id, None, if_match, scope, create_only)

        async def fill(staged: StagedUpload) -> None:
            change.pinned = await receive_upload(body, boundary, staged, self._settings.max_adapter_bytes)
            scope.check_pin(change.pinned)

        return self._reply(await self._register(change, "upload", fill))

    async def roll_back(
        self,
        id: str,
        version: int,
        pinned: bool | None = None,
        if_match: IfMatch = None,
        scope: Scope = EVERYTHING,
        edits: Edits = NO_EDITS,
    ) -> AdapterRecord:
        """Make an earlier version's content current, as the next version. An unloaded id is then served again."""
        change = Change(id, pinned, if_match, scope, edits=edits)

        async def fill(staged: StagedUpload) -> None:
            entry = await kept_version(self.store, await self.store.head(id), version)
            change.has_template = bool(entry.content and entry.content.has_template)
            await copy_out(self.store, entry, staged)

        return self._reply(await self._register(change, f"version {version}", fill))[0]

    async def amend(
        self,
        id: str,
        pinned: bool | None = None,
        if_match: IfMatch = None,
        scope: Scope = EVERYTHING,
        edits: Edits = NO_EDITS,
    ) -> AdapterRecord:
        """Change the pin, tags and labels, with no new version."""
        _, head = await self._finish(self._writer.amend(Change(check_id(id), pinned, if_match, scope, edits=edits)))
        return self._noted(record_of(head))

    async def unload(self, id: str) -> None:
        await self._finish(self._writer.remove(Change(check_id(id)), unload=True))

    async def delete(self, id: str, if_match: IfMatch = None) -> None:
        await self._finish(self._writer.remove(Change(check_id(id), None, if_match), unload=False))

    async def describe(self, reference: str) -> AdapterDetail:
        id, version = parse_reference(reference)
        head = await self.store.head(id)
        number = main_version(tag_weights(head, version)) if isinstance(version, str) else version
        entry = await served_version(self.store, head, number)
        record = self._noted(record_of(head, entry, self._tier(entry)))
        if isinstance(version, int) and version != head.version:
            record.etag = str(version)
        history = await self.store.history(head)
        versions = [version_of(entry) for entry in history.values() if isinstance(entry, Entry)]
        if lost := [number for number, entry in history.items() if isinstance(entry, Damage)]:
            record.warnings.append(f"The store has lost its record of {spell_versions(lost)}.")
        others = await self.residency.others(id) if self.residency else []
        if others is None:
            record.warnings.append("Redis is unreachable, so residency shows only this replica.")
        for unpinned, failure in self._pins.failures.get(id, {}).items():
            which = "It" if unpinned == head.version else f"Its tagged version {unpinned}"
            record.warnings.append(f"{which} is not pinned on {self.replica}: {failure}")
        mine = [Residency(self.replica, *place) for place in self.residents.tiers(id)]
        residency = sorted(place for place in mine + (others or []) if place.version in history)
        return AdapterDetail(**asdict(record), versions=versions, residency=residency)

    async def page(
        self,
        prefix: str = "",
        cursor: str = "",
        limit: int = 100,
        scope: Scope = EVERYTHING,
        labels: Sequence[str] = (),
    ) -> AdapterPage:
        page, last = AdapterPage([], None), None
        async with aclosing(self.store.heads(scope.within(prefix), cursor)) as heads:
            async for head in heads:
                if isinstance(head, Entry) and not (head.kept and has_labels(head, labels)):
                    continue
                if len(page.adapters) + len(page.damaged) + len(page.unloaded) == limit:
                    page.next = last
                    break
                last = head.id
                if isinstance(head, Damage):
                    page.damaged.append(head.id)
                elif head.content:
                    page.adapters.append(self._noted(record_of(head, tier=self._tier(head))))
                else:
                    page.unloaded.append(Unloaded(head.id, head.version, list(head.kept)))
        return page

    def divide_among(self, keys: dict[str, Key]) -> None:
        """Follow a change of the keys, which may give ids to other tenants."""
        if self.residents.change_owners(_owners(keys)) & self._pins.ids:
            self._tasks.spawn(self._pins.follow_store())

    def has_seen(self, id: str) -> bool:
        """Whether this replica has seen the id registered, now or before."""
        return self.store.last_seen(id) is not None

    async def _fetch(self, change: Change, source: str, sources: Sources) -> Outcome:
        return await self._register(change, source, lambda staged: sources.fetch(source, staged))

    async def _register(self, change: Change, source: str, fill: Callable[[StagedUpload], Awaitable[None]]) -> Outcome:
        if check_id(change.id) == self._settings.served_model_name:
            raise Problem("invalid_adapter_id", f"{change.id!r} is the base model's name. Choose another id.")
        return await self._finish(self._writer.register(change, source, fill))

    def _reply(self, outcome: Outcome) -> tuple[AdapterRecord, bool]:
        """The record for a PUT of content, and whether the id is new."""
        before, after = outcome
        record = self._noted(record_of(after))
        record.unchanged = after.version == before.version
        return record, not before.kept

    def _noted(self, record: AdapterRecord) -> AdapterRecord:
        record.warnings = [*record.warnings, *self._base_form.warnings(record.trained_on)]
        return record

    def _tier(self, entry: Entry) -> Tier | None:
        return dict(self.residents.tiers(entry.id)).get(entry.version)

    def _changed(self, head: Entry) -> None:
        self.residents.retire(head)
        if self.memories:
            self.memories.follow(head)
        if self.residency:
            self.residency.saw(head)

    async def _finish(self, write: Coroutine[Any, Any, Outcome]) -> Outcome:
        """A change runs to its end even if its caller is cancelled, as threads and the packer are using its files."""
        outcome = await asyncio.shield(self._tasks.spawn(write))
        if self.residency:
            await self.residency.announce(outcome.after)
        return outcome

    async def _follow_store(self) -> None:
        try:
            await self._pins.follow_store()
            self.outages.polled = True
        except Problem as problem:
            self.outages.polled = problem.code != "store_unreachable"
            raise


async def _repeat(period: float, chore: Callable[[], Awaitable[None]]) -> None:
    failing = False
    while True:
        await asyncio.sleep(period)
        try:
            await chore()
            failing = False
        except Exception as error:
            if not failing:
                log.warning("Upkeep of the store failed, and will be tried again", cause=str(error))
            failing = True
