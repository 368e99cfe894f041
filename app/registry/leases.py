"""How a request gets its adapters: it fixes their versions, and holds them in host memory until it ends."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from loramux.app.common.errors import Problem
from loramux.app.common.files import resolve_folder
from loramux.app.common.heads import Head
from loramux.app.common.messages import HostAdapter
from loramux.app.common.settings import Settings
from loramux.app.registry.cache.residents import Mix, Residents
from loramux.app.registry.cache.text_files import TextCache, TextFiles, text_key
from loramux.app.registry.changes import Change
from loramux.app.registry.scope import EVERYTHING, Scope
from loramux.app.registry.sources.fetch import Sources
from loramux.app.registry.sources.limits import NoAdapter
from loramux.app.registry.splits import Draws
from loramux.app.registry.store.ids import parse_reference
from loramux.app.registry.store.outages import Outages
from loramux.app.registry.store.records import Entry
from loramux.app.registry.store.store import Store
from loramux.app.registry.tasks import Tasks
from loramux.app.registry.versions import served_version, tag_weights, unknown_adapter
from loramux.app.registry.writer import Outcome

PARALLEL_FALLBACKS = 8
Fetch = Callable[[Change, str, Sources], Awaitable[Outcome]]  # registers what is at a source


@dataclass
class Lease:
    """Keeps a request's adapter in host memory, whatever happens to its id meanwhile."""

    adapter: HostAdapter
    versions: list[tuple[str, int]]
    vocab_size: int
    invocation_tokens: list[int] | None
    text: TextFiles | None
    has_template: bool
    head: Head | None  # a mix has none
    _release: Callable[[], None] | None

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()


class Leases:
    """Gives out leases. With --adapter-fallback, it first registers an id that has never been registered."""

    def __init__(self, settings: Settings, store: Store, outages: Outages, residents: Residents, fetch: Fetch) -> None:
        self._settings, self._store, self._outages, self._residents = settings, store, outages, residents
        self._fetch, self._texts = fetch, TextCache(store)
        self.tasks = Tasks()
        self._fallbacks: dict[str, asyncio.Task[Entry]] = {}
        self._fallback_slots = asyncio.Semaphore(PARALLEL_FALLBACKS)

    async def lease(
        self, refs: list[tuple[str, float]], scope: Scope = EVERYTHING, draws: Draws | None = None
    ) -> Lease:
        """Each of `refs` is ID, ID@VERSION or ID@TAG, with its weight. `draws` chooses where a tag is split."""
        draws = draws or Draws()
        mix = [(await self._resolve(reference, scope, draws), weight) for reference, weight in refs]
        try:
            return await self._hold(mix)
        except Problem as problem:
            if problem.code not in ("store_damaged", "adapter_refused", "internal_error"):
                raise
        # The files may have been swept while it waited to load. Then the log now says what became of them.
        return await self._hold([(await self._resolve(reference, scope, draws), weight) for reference, weight in refs])

    async def _hold(self, mix: Mix) -> Lease:
        contents = [entry.content for entry, _ in mix if entry.content]
        texts = {key: entry for entry, _ in mix if (key := text_key(entry))}
        if len(texts) > 1 or any(content.invocation_tokens != contents[0].invocation_tokens for content in contents):
            detail = "These adapters have different tokenizers, templates or invocation tokens. Use them apart."
            raise Problem("adapters_do_not_mix", detail)
        text = await self._texts.get(*texts.popitem()) if texts else None
        packed = await self._residents.hold(mix)
        return Lease(
            packed.adapter,
            [(entry.id, entry.version) for entry, _ in mix],
            max(content.vocab_size for content in contents),
            contents[0].invocation_tokens,
            text,
            any(content.has_template for content in contents),
            None if packed.is_mix else contents[0].head,
            lambda: self._residents.release(packed),
        )

    async def _resolve(self, reference: str, scope: Scope, draws: Draws) -> Entry:
        id, version = parse_reference(reference)
        head = await self._outages.head(id) if scope.sees(id) else Entry(id=id)
        if not head.version and id == self._settings.served_model_name:
            detail = f"{id!r} is the base model's name, not an adapter's. For the base model, name no adapter."
            raise Problem("adapter_not_found", detail)
        if not head.version and version is None and self._settings.adapter_fallback and scope.sees(id):
            if id not in self._fallbacks:
                self._fallbacks[id] = self.tasks.spawn(self._fall_back(id, self._settings.adapter_fallback, scope))
            head = await asyncio.shield(self._fallbacks[id])
        if isinstance(version, str):
            version = draws.choose(id, version, tag_weights(head, version))
        return await served_version(self._store, head, version)

    async def _fall_back(self, id: str, prefix: str, scope: Scope) -> Entry:
        settings = self._settings
        try:
            async with self._fallback_slots:
                prefix = prefix if "://" in prefix else str(await asyncio.to_thread(resolve_folder, prefix))
                prefix = prefix.removesuffix("/") + "/"
                roots, owner = (prefix, *settings.adapter_roots), self._residents.owners.of(id)
                if owner:  # whoever asks, or a link in a tenant's folder could bring it another's adapter
                    roots = prefix + Scope(prefixes=(owner,)).own_folder(id), *(scope.roots or ())
                sources = await asyncio.to_thread(Sources, roots, settings.max_adapter_bytes, bool(owner))
                return (await self._fetch(Change(id, scope=scope, origin="fallback"), prefix + id, sources)).after
        except NoAdapter as problem:  # its text may list a folder, which is not for every caller to see
            raise unknown_adapter(Entry(id=id)) from problem
        finally:
            del self._fallbacks[id]
