"""Adapters by name: what the routes call to change them, and what a request calls to use one."""

import asyncio
import os
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import asdict

from loramux.app.common.errors import Problem
from loramux.app.common.messages import HostAdapter
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.pins import Pins
from loramux.app.registry.cache.residency import Fleet, Residency
from loramux.app.registry.cache.residents import Mix, Residents, Tier
from loramux.app.registry.cache.text_files import TextCache, TextFiles, text_key
from loramux.app.registry.changes import Change, IfMatch, Origin, spell_versions, unknown_adapter
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.scope import EVERYTHING, Owners, Scope
from loramux.app.registry.sources.fetch import Sources, resolve_folder
from loramux.app.registry.sources.limits import NoAdapter
from loramux.app.registry.sources.upload import receive_upload
from loramux.app.registry.store.base_identity import default_store, identify_base
from loramux.app.registry.store.base_samples import sample_base
from loramux.app.registry.store.ids import check_id, parse_reference
from loramux.app.registry.store.objects import open_objects
from loramux.app.registry.store.ownership import claim_store
from loramux.app.registry.store.records import Entry
from loramux.app.registry.store.retention import set_retention
from loramux.app.registry.store.staging import Draft
from loramux.app.registry.store.store import Damage, Store
from loramux.app.registry.store.sweeper import sweep
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord, Unloaded, record_of, version_of
from loramux.app.registry.writer import Outcome, Writer

log = structlog.get_logger()
T = TypeVar("T")

POLL = 5.0  # seconds between looks at other replicas' pins and deletes
PROBE = 0.25  # seconds between looks at a store that is unreachable
PARALLEL_FALLBACKS = 8


@dataclass
class Lease:
    """Keeps a request's adapter in host memory, whatever happens to its id meanwhile."""

    adapter: HostAdapter
    versions: list[tuple[str, int]]
    vocab_size: int
    invocation_tokens: list[int] | None
    text: TextFiles | None
    has_template: bool
    _release: Callable[[], None] | None

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()


def _reply(outcome: Outcome) -> tuple[AdapterRecord, bool]:
    """The record for a PUT of content, and whether the id is new."""
    before, after = outcome
    record = record_of(after, bool(after.pinned_at))
    record.unchanged = after.version == before.version
    return record, not before.kept


class Registry:
    def __init__(self, settings: Settings, arena_fd: int, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self._base = identify_base(Path(settings.engine.model_folder), settings.model)
        self._samples = sample_base(Path(settings.engine.model_folder))
        self._owners = Owners(prefix for key in settings.keys.values() for prefix in key.prefixes or ())
        self._sources = Sources(settings.adapter_roots, settings.max_adapter_bytes)
        self._packer = Packer(settings.engine, settings.model, arena_fd)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._chores: list[asyncio.Task[None]] = []
        self._writes: set[asyncio.Task[Any]] = set()
        self._fallbacks: dict[str, asyncio.Task[Entry]] = {}
        self._fallback_slots = asyncio.Semaphore(PARALLEL_FALLBACKS)
        self.fleet: Fleet | None = None
        self._polled = True  # whether the store answered the last look at its pins
        self.replica = f"{socket.gethostname()}:{settings.port}:{os.getpid()}"
        self.store = Store(open_objects(settings.store or default_store(self._base)), self._changed)
        size, wait = os.fstat(arena_fd).st_size, settings.engine.max_queue_wait
        self.residents = Residents(self.store, engine, self._packer, size, wait, self._owners)
        self._pins = Pins(self.store, self.residents, engine, self._lock)
        self._writer = Writer(self.store, self._packer, self.residents, self._pins, self._lock)
        self._texts = TextCache(self.store)

    async def start(self) -> None:
        settings, grace = self._settings, self._settings.sweep_after
        self.store.uid = await claim_store(self.store.objects, self._base, self._samples)
        if settings.keep_versions:
            await set_retention(self.store.objects, settings.keep_versions)
        log.info("Opened the store", store=self.store.objects.location)
        for root in filter(None, (*settings.adapter_roots, settings.adapter_fallback)):
            if "://" not in root and not await asyncio.to_thread(os.path.isdir, resolve_folder(root)):
                log.warning("An --adapter-root or --adapter-fallback is not a folder", path=root)  # it may come later
        if settings.redis_url:
            self.fleet = Fleet(settings.redis_url, self.store, self.replica, self.residents, self._engine)
            self.store.ask_others = self.fleet.latest_entry
            self._chores.append(asyncio.create_task(self.fleet.run()))
        await self._packer.start()
        self.residents.device_budget = (await self._engine.ready()).adapter_memory
        await self._pins.follow_store()
        for id, source in settings.adapters:
            await self._register_flag(id, source)
        self._repeat(PROBE, self._probe)
        self._repeat(min(POLL, grace / 2), self._follow_store)
        self._repeat(min(POLL, grace / 2), lambda: sweep(self.store, grace, self.residents.by_id))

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
        tasks = [*self._chores, *self._writes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.residents.host.close()
        if self.fleet:
            await self.fleet.close()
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
    ) -> tuple[AdapterRecord, bool]:
        """Returns the current version's record, and whether the id is new."""
        sources = self._sources
        if scope.roots is not None:
            sources = await asyncio.to_thread(Sources, scope.roots, self._settings.max_adapter_bytes, confined=True)
        return _reply(await self._fetch(Change(id, pinned, if_match, scope, create_only, origin), source, sources))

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

        async def fill(draft: Draft) -> None:
            change.pinned = await receive_upload(body, boundary, draft, self._settings.max_adapter_bytes)
            scope.check_pin(change.pinned)

        return _reply(await self._register(change, "upload", fill))

    async def roll_back(
        self, id: str, version: int, pinned: bool | None = None, if_match: IfMatch = None, scope: Scope = EVERYTHING
    ) -> AdapterRecord:
        """Make an earlier version's content current, as the next version. An unloaded id is then served again."""

        async def fill(draft: Draft) -> None:
            await self.store.copy_out(await self._kept_version(await self.store.head(id), version), draft)

        return _reply(await self._register(Change(id, pinned, if_match, scope), f"version {version}", fill))[0]

    async def set_pinned(self, id: str, pinned: bool, if_match: IfMatch = None) -> AdapterRecord:
        _, head = await self._finish(self._writer.set_pinned(Change(check_id(id), pinned, if_match)))
        return record_of(head, bool(head.pinned_at))

    async def unload(self, id: str) -> None:
        await self._finish(self._writer.unload(Change(check_id(id))))

    async def delete(self, id: str, if_match: IfMatch = None) -> None:
        await self._finish(self._writer.delete(Change(check_id(id), None, if_match)))

    async def describe(self, reference: str) -> AdapterDetail:
        id, version = parse_reference(reference)
        head = await self.store.head(id)
        entry = await self._pick(head, version)
        record = record_of(entry, bool(head.pinned_at) and version in (None, head.version), self._tier(entry))
        history = await self.store.history(head)
        versions = [version_of(entry) for entry in history.values() if isinstance(entry, Entry)]
        if lost := [number for number, entry in history.items() if isinstance(entry, Damage)]:
            record.warnings.append(f"The store has lost its record of {spell_versions(lost)}.")
        others = await self.fleet.others(id) if self.fleet else []
        if others is None:
            record.warnings.append("Redis is unreachable, so residency shows only this replica.")
        if failure := self._pins.failures.get(id):
            record.warnings.append(f"It is not pinned on {self.replica}: {failure}")
        mine = [Residency(self.replica, *place) for place in self.residents.tiers(id)]
        residency = sorted(place for place in mine + (others or []) if place.version in history)
        return AdapterDetail(**asdict(record), versions=versions, residency=residency)

    async def page(
        self, prefix: str = "", cursor: str = "", limit: int = 100, scope: Scope = EVERYTHING
    ) -> AdapterPage:
        page, last = AdapterPage([], None), None
        async with aclosing(self.store.heads(scope.within(prefix), cursor)) as heads:
            async for head in heads:
                if isinstance(head, Entry) and not head.kept:
                    continue
                if len(page.adapters) + len(page.damaged) + len(page.unloaded) == limit:
                    page.next = last
                    break
                last = head.id
                if isinstance(head, Damage):
                    page.damaged.append(head.id)
                elif head.content:
                    page.adapters.append(record_of(head, bool(head.pinned_at), self._tier(head)))
                else:
                    page.unloaded.append(Unloaded(head.id, head.version, list(head.kept)))
        return page

    @property
    def store_reachable(self) -> bool:
        """Known even while no request needs the store."""
        return self.store.reachable and self._polled

    def has_seen(self, id: str) -> bool:
        """Whether this replica has seen the id registered, now or before."""
        return self.store.last_seen(id) is not None

    async def lease(self, refs: list[tuple[str, float]], scope: Scope = EVERYTHING) -> Lease:
        """Fix the versions that a request will use, and have them in host memory."""
        mix = [(await self._resolve(reference, scope), weight) for reference, weight in refs]
        try:
            return await self._lease(mix)
        except Problem as problem:
            if problem.code not in ("store_damaged", "adapter_refused", "internal_error"):
                raise
        # The files may have been swept while it waited to load. Then the log now says what became of them.
        return await self._lease([(await self._resolve(reference, scope), weight) for reference, weight in refs])

    async def _lease(self, mix: Mix) -> Lease:
        contents = [entry.content for entry, _ in mix if entry.content]
        texts = {key: entry for entry, _ in mix if (key := text_key(entry))}
        if len(texts) > 1 or any(content.invocation_tokens != contents[0].invocation_tokens for content in contents):
            detail = "These adapters have different tokenizers, templates or invocation tokens. Use them apart."
            raise Problem("adapters_do_not_mix", detail)
        text = await self._texts.get(*texts.values()) if texts else None
        copy = await self.residents.hold(mix)
        return Lease(
            copy.adapter,
            [(entry.id, entry.version) for entry, _ in mix],
            max(content.vocab_size for content in contents),
            contents[0].invocation_tokens,
            text,
            any(content.has_template for content in contents),
            lambda: self.residents.host.release(copy),
        )

    async def _resolve(self, reference: str, scope: Scope) -> Entry:
        id, version = parse_reference(reference)
        head = await self.store.head_or_last_seen(id) if scope.sees(id) else Entry(id=id)
        if not head.version and id == self._settings.served_model_name:
            detail = f"{id!r} is the base model's name, not an adapter's. For the base model, name no adapter."
            raise Problem("adapter_not_found", detail)
        if not head.version and version is None and self._settings.adapter_fallback and scope.sees(id):
            if id not in self._fallbacks:
                self._fallbacks[id] = self._spawn(self._fall_back(id, self._settings.adapter_fallback, scope))
            head = await asyncio.shield(self._fallbacks[id])
        return await self._pick(head, version)

    async def _pick(self, head: Entry, version: int | None) -> Entry:
        if head.content is None:
            raise unknown_adapter(head)
        return head if version is None else await self._kept_version(head, version)

    async def _kept_version(self, head: Entry, version: int) -> Entry:
        if not head.kept:
            raise unknown_adapter(head)
        if version in head.kept:
            return await self.store.version(head, version)
        kept = f"It keeps {spell_versions(head.kept)}."
        if version > head.version:
            raise Problem("version_not_found", f"Adapter {head.id!r} has no version {version}. {kept}")
        detail = f"Version {version} of {head.id!r} was deleted or unloaded, or is older than --keep-versions keeps."
        raise Problem("version_retired", f"{detail} {kept}")

    async def _fall_back(self, id: str, prefix: str, scope: Scope) -> Entry:
        settings = self._settings
        try:
            async with self._fallback_slots:
                prefix = prefix if "://" in prefix else str(await asyncio.to_thread(resolve_folder, prefix))
                prefix = prefix.removesuffix("/") + "/"
                roots, owner = (prefix, *settings.adapter_roots), self._owners.of(id)
                if owner:  # whoever asks, or a link in a tenant's folder could bring it another's adapter
                    roots = prefix + Scope(prefixes=(owner,)).own_folder(id), *(scope.roots or ())
                sources = await asyncio.to_thread(Sources, roots, settings.max_adapter_bytes, bool(owner))
                return (await self._fetch(Change(id, scope=scope, origin="fallback"), prefix + id, sources)).after
        except NoAdapter as problem:  # its text may list a folder, which is not for every caller to see
            raise unknown_adapter(Entry(id=id)) from problem
        finally:
            del self._fallbacks[id]

    async def _fetch(self, change: Change, source: str, sources: Sources) -> Outcome:
        return await self._register(change, source, lambda draft: sources.fetch(source, draft))

    async def _register(self, change: Change, source: str, fill: Callable[[Draft], Awaitable[None]]) -> Outcome:
        if check_id(change.id) == self._settings.served_model_name:
            raise Problem("invalid_adapter_id", f"{change.id!r} is the base model's name. Choose another id.")
        return await self._finish(self._writer.register(change, source, fill))

    def _tier(self, entry: Entry) -> Tier | None:
        return dict(self.residents.tiers(entry.id)).get(entry.version)

    def _changed(self, head: Entry) -> None:
        self.residents.retire(head)
        if self.fleet:
            self.fleet.saw(head)

    def _lock(self, id: str) -> asyncio.Lock:
        return self._locks.setdefault(id, asyncio.Lock())

    def _spawn(self, write: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def done(task: asyncio.Task[T]) -> None:
            self._writes.remove(task)
            if not task.cancelled():
                task.exception()  # its caller may have gone

        task = asyncio.create_task(write)
        self._writes.add(task)
        task.add_done_callback(done)
        return task

    async def _finish(self, write: Coroutine[Any, Any, Outcome]) -> Outcome:
        """A change runs to its end even if its caller is cancelled, as threads and the packer are using its files."""
        outcome = await asyncio.shield(self._spawn(write))
        if self.fleet:
            await self.fleet.announce(outcome.after)
        return outcome

    async def _follow_store(self) -> None:
        try:
            await self._pins.follow_store()
            self._polled = True
        except Problem as problem:
            self._polled = problem.code != "store_unreachable"
            raise

    async def _probe(self) -> None:
        if not self.store.reachable:
            await self.store.probe()

    def _repeat(self, period: float, chore: Callable[[], Awaitable[None]]) -> None:
        async def loop() -> None:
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

        self._chores.append(asyncio.create_task(loop()))
