"""Adapters by name: what the routes call to change them, and what a request calls to use one."""

import asyncio
import os
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import asdict

from loramux.app.engine_client import EngineClient
from loramux.app.errors import Problem
from loramux.app.messages import HostAdapter
from loramux.app.packer.client import Packer
from loramux.app.registry.base_identity import default_store, identify_base
from loramux.app.registry.ids import check_id, parse_reference
from loramux.app.registry.limits import NoAdapter
from loramux.app.registry.objects import open_objects
from loramux.app.registry.pins import Pins
from loramux.app.registry.records import Entry
from loramux.app.registry.residency import Fleet, Residency
from loramux.app.registry.residents import Mix, Residents, Tier
from loramux.app.registry.scope import EVERYTHING, Scope
from loramux.app.registry.sources import Sources, resolve_folder
from loramux.app.registry.staging import Draft
from loramux.app.registry.store import Damage, Store
from loramux.app.registry.sweeper import sweep
from loramux.app.registry.text_files import TextCache, TextFiles, text_key
from loramux.app.registry.upload import receive_upload
from loramux.app.registry.views import AdapterDetail, AdapterPage, AdapterRecord, record_of, version_of
from loramux.app.registry.writer import Change, Writer, unknown_adapter
from loramux.app.settings import Settings

log = structlog.get_logger()
T = TypeVar("T")
IfMatch = Collection[str] | None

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


class Registry:
    def __init__(self, settings: Settings, arena_fd: int, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self._base = identify_base(Path(settings.engine.model_folder), settings.model)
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
        self.residents = Residents(self.store, engine, self._packer, size, wait)
        self._pins = Pins(self.store, self.residents, engine, self._lock)
        self._writer = Writer(self.store, self._packer, self.residents, self._pins, self._lock, settings.keep_versions)
        self._texts = TextCache(self.store)

    async def start(self) -> None:
        settings, grace = self._settings, self._settings.sweep_after
        await self.store.open(self._base)
        log.info("Opened the store", store=self.store.objects.location)
        for root in filter(None, (*settings.adapter_roots, settings.adapter_fallback)):
            if "://" not in root and not await asyncio.to_thread(os.path.isdir, resolve_folder(root)):
                log.warning("An --adapter-root or --adapter-fallback is not a folder", path=root)  # it may come later
        if settings.redis_url:
            self.fleet = Fleet(settings.redis_url, self.store.uid, self.replica, self.residents, self._engine)
            self._chores.append(asyncio.create_task(self.fleet.run()))
        await self._packer.start()
        self.residents.device_budget = (await self._engine.ready()).adapter_memory
        await self._pins.follow_store()
        anywhere = Sources(None, settings.max_adapter_bytes)
        for id, source in settings.adapters:
            try:
                entry, _ = await self._fetch(Change(id), source, anywhere)
            except Problem as problem:
                raise Problem(problem.status, problem.code, f"--adapter {id}={source}: {problem}") from problem
            log.info("Registered an adapter", id=id, version=entry.version)
        self._repeat(PROBE, self._probe)
        self._repeat(min(POLL, grace / 2), self._follow_store)
        self._repeat(min(POLL, grace / 2), lambda: sweep(self.store, grace, self.residents.by_id))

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
        self, id: str, source: str, pinned: bool | None = None, if_match: IfMatch = None, scope: Scope = EVERYTHING
    ) -> tuple[AdapterRecord, bool]:
        """Returns the current version's record, and whether the id is new."""
        sources = self._sources
        if scope.roots is not None:
            sources = await asyncio.to_thread(Sources, scope.roots, self._settings.max_adapter_bytes, confined=True)
        entry, created = await self._fetch(Change(id, pinned, if_match), source, sources)
        return self._record(entry), created

    async def upload(
        self, id: str, body: AsyncIterable[bytes], boundary: str, if_match: IfMatch = None, scope: Scope = EVERYTHING
    ) -> tuple[AdapterRecord, bool]:
        change = Change(id, None, if_match)

        async def fill(draft: Draft) -> None:
            change.pinned = await receive_upload(body, boundary, draft, self._settings.max_adapter_bytes)
            scope.check_pin(change.pinned)

        entry, created = await self._register(change, "upload", fill)
        return self._record(entry), created

    async def roll_back(
        self, id: str, version: int, pinned: bool | None = None, if_match: IfMatch = None
    ) -> AdapterRecord:
        """Make an earlier version's content current, as the next version."""

        async def fill(draft: Draft) -> None:
            old = await self._pick(await self.store.head(id), version)
            assert old.content
            async with self.store.checkout(old) as folder:
                for name in old.content.files:
                    await draft.copy_path(name, folder / name)
            if draft.files != old.content.files:
                raise self.store.damaged(id, f"files/{old.folder} is altered")

        return self._record((await self._register(Change(id, pinned, if_match), f"version {version}", fill))[0])

    async def set_pinned(self, id: str, pinned: bool, if_match: IfMatch = None) -> AdapterRecord:
        return self._record(await self._finish(self._writer.set_pinned(Change(check_id(id), pinned, if_match))))

    async def delete(self, id: str, if_match: IfMatch = None) -> None:
        await self._finish(self._writer.delete(Change(check_id(id), None, if_match)))

    async def describe(self, reference: str) -> AdapterDetail:
        id, version = parse_reference(reference)
        head = await self.store.head(id)
        entry = await self._pick(head, version)
        record = record_of(entry, bool(head.pinned_at) and version in (None, head.version), self._tier(entry))
        versions = [version_of(entry) for entry in await self.store.history(head)]
        others = await self.fleet.others(id) if self.fleet else []
        if others is None:
            record.warnings.append("Redis is unreachable, so residency shows only this replica.")
        if failure := self._pins.failures.get(id):
            record.warnings.append(f"It is not pinned on {self.replica}: {failure}")
        mine = [Residency(self.replica, *place) for place in self.residents.tiers(id)]
        residency = sorted(place for place in mine + (others or []) if place.version >= head.oldest)
        return AdapterDetail(**asdict(record), versions=versions, residency=residency)

    async def page(
        self, prefix: str = "", cursor: str = "", limit: int = 100, scope: Scope = EVERYTHING
    ) -> AdapterPage:
        heads, more = await self.store.page(scope.within(prefix), cursor, limit)
        records = [record_of(head, bool(head.pinned_at), self._tier(head)) for head in heads if isinstance(head, Entry)]
        damaged = [head.id for head in heads if isinstance(head, Damage)]
        return AdapterPage(records, heads[-1].id if more else None, damaged)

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
            raise Problem(422, "adapters_do_not_mix", detail)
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
            raise Problem(404, "adapter_not_found", detail)
        if not head.version and version is None and self._settings.adapter_fallback and scope.sees(id):
            if id not in self._fallbacks:
                self._fallbacks[id] = self._spawn(self._fall_back(id, self._settings.adapter_fallback, scope))
            head = await asyncio.shield(self._fallbacks[id])
        return await self._pick(head, version)

    async def _pick(self, head: Entry, version: int | None) -> Entry:
        if head.content is None:
            raise unknown_adapter(head.id)
        if version is None:
            return head
        if head.oldest <= version <= head.version:
            return await self.store.version(head, version)
        kept = f"Use one of versions {head.oldest} to {head.version}."
        if version > head.version:
            raise Problem(404, "version_not_found", f"Adapter {head.id!r} has no version {version}. {kept}")
        detail = f"Version {version} of {head.id!r} was deleted, or is older than --keep-versions keeps. {kept}"
        raise Problem(410, "version_retired", detail)

    async def _fall_back(self, id: str, prefix: str, scope: Scope) -> Entry:
        settings = self._settings
        try:
            async with self._fallback_slots:
                prefix = prefix if "://" in prefix else str(await asyncio.to_thread(resolve_folder, prefix))
                prefix = prefix.removesuffix("/") + "/"
                roots = prefix, *settings.adapter_roots
                if not scope.sees_all:  # or a link in its own folder could lead into another's
                    roots = prefix + scope.own_folder(id), *(scope.roots or ())
                sources = await asyncio.to_thread(Sources, roots, settings.max_adapter_bytes, not scope.sees_all)
                return (await self._fetch(Change(id, only_if_new=True), prefix + id, sources))[0]
        except NoAdapter as problem:  # its text may list a folder, which is not for every caller to see
            raise unknown_adapter(id) from problem
        finally:
            del self._fallbacks[id]

    async def _fetch(self, change: Change, source: str, sources: Sources) -> tuple[Entry, bool]:
        return await self._register(change, source, lambda draft: sources.fetch(source, draft))

    async def _register(
        self, change: Change, source: str, fill: Callable[[Draft], Awaitable[None]]
    ) -> tuple[Entry, bool]:
        if check_id(change.id) == self._settings.served_model_name:
            raise Problem(400, "invalid_adapter_id", f"{change.id!r} is the base model's name. Choose another id.")
        return await self._finish(self._writer.register(change, source, fill))

    def _record(self, head: Entry) -> AdapterRecord:
        return record_of(head, bool(head.pinned_at))

    def _tier(self, entry: Entry) -> Tier | None:
        return dict(self.residents.tiers(entry.id)).get(entry.version)

    def _changed(self, head: Entry) -> None:
        self.residents.retire(head)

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

    async def _finish(self, write: Coroutine[Any, Any, T]) -> T:
        """A change runs to its end even if its caller is cancelled, as threads and the packer are using its files."""
        return await asyncio.shield(self._spawn(write))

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
