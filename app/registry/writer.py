"""Changes to an id: new content, pinning and deleting. Each is checked and made ready before the store hears of it."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from loramux.app.errors import Problem
from loramux.app.packer.client import Packer
from loramux.app.registry.host_tier import Copy
from loramux.app.registry.limits import is_weights
from loramux.app.registry.pins import Pins
from loramux.app.registry.records import Content, Entry, digest_files
from loramux.app.registry.residents import Residents
from loramux.app.registry.staging import Draft
from loramux.app.registry.store import Damage, Store

ATTEMPTS = 12


@dataclass
class Change:
    id: str
    pinned: bool | None = None  # None leaves it as it is
    if_match: Collection[str] | None = None  # versions, or "*"
    only_if_new: bool = False  # do nothing if the id is registered, or once was

    def check(self, head: Entry) -> None:
        if self.if_match is None or (head.content and ("*" in self.if_match or str(head.version) in self.if_match)):
            return
        state = f"is at version {head.version}" if head.content else "is not registered"
        detail = f"Adapter {self.id!r} {state}, which If-Match does not name. Read it again, and decide anew."
        raise Problem(412, "version_mismatch", detail)


def unknown_adapter(id: str) -> Problem:
    return Problem(404, "adapter_not_found", f"No adapter {id!r} is registered. PUT /admin/adapters/{id} adds it.")


def _contended(id: str) -> Problem:
    return Problem(503, "write_contention", f"Other replicas keep changing {id!r}. Repeat the request.")


class Writer:
    def __init__(
        self,
        store: Store,
        packer: Packer,
        residents: Residents,
        pins: Pins,
        lock: Callable[[str], asyncio.Lock],
        keep_versions: int,
    ) -> None:
        self._store, self._packer, self._residents, self._pins = store, packer, residents, pins
        self._lock, self._keep = lock, keep_versions

    async def register(
        self, change: Change, source: str, fill: Callable[[Draft], Awaitable[None]]
    ) -> tuple[Entry, bool]:
        """Make what `fill` writes the id's current content. Returns its entry, and whether the id is new."""
        change.check(await self._store.head(change.id))  # before any bytes move
        async with self._store.objects.staging.draft() as draft:
            await fill(draft)
            weights = [draft.path / name for name in draft.files if is_weights(name)]
            syncing = asyncio.gather(*map(self._store.objects.prepare, weights), return_exceptions=True)
            copy = None
            try:
                content = await self._inspect(draft, source)
                copy = await self._residents.hold_draft(content.digest, draft.path, content.bytes, wait=False)
                for failure in filter(None, await syncing):
                    raise failure
                async with self._lock(change.id):
                    return await self._commit(change, lambda head: self._next(change, head, content), draft, copy)
            finally:
                self._packer.forget(draft.path)
                if copy:
                    self._residents.release_draft(copy)
                await syncing

    async def set_pinned(self, change: Change) -> Entry:
        def step(head: Entry) -> Entry:
            if head.content is None:
                raise unknown_adapter(change.id)
            return self._next(change, head, head.content)

        async with self._lock(change.id):
            return (await self._commit(change, step))[0]

    async def delete(self, change: Change) -> None:
        def step(head: Entry) -> Entry:
            if head.content is None:
                raise unknown_adapter(change.id)
            return Entry(id=head.id, version=head.version, oldest=head.version + 1)

        async with self._lock(change.id):
            try:
                await self._commit(change, step)
            except Damage as damage:
                # Its version is lost. Each takes an entry, so none that was given out is above the entry's number.
                lost = Entry(id=change.id, number=damage.entry, version=damage.entry)
                if change.if_match is not None or not damage.entry:
                    raise
                if not await self._store.append(lost, replace(lost, oldest=lost.version + 1)):
                    raise _contended(change.id) from None

    async def _inspect(self, draft: Draft, source: str) -> Content:
        summary = await self._packer.inspect(draft.path, keep=True)
        self._residents.check_fits(summary.bytes)
        await draft.keep({n: n for n in draft.files if n.startswith("adapter_") or n in summary.text_files})
        return Content(
            digest=digest_files(draft.files),
            files=draft.files,
            source=source,
            created=datetime.now(UTC),
            rank=summary.rank,
            modules=list(summary.modules),
            bytes=summary.bytes,
            vocab_size=summary.vocab_size,
            trained_on=summary.trained_on,
            warnings=list(summary.warnings),
            invocation_tokens=summary.invocation_tokens,
            text_files=list(summary.text_files),
            has_template=summary.has_template,
        )

    def _next(self, change: Change, head: Entry, content: Content) -> Entry:
        if change.only_if_new and head.version:
            return head
        pinned = bool(head.pinned_at) if change.pinned is None else change.pinned
        state = replace(head, pinned_at=(head.pinned_at or head.number + 1) if pinned else 0)
        if content.same_as(head.content):
            return state
        version = head.version + 1
        return replace(state, version=version, oldest=max(head.oldest, version - self._keep + 1), content=content)

    async def _commit(
        self, change: Change, step: Callable[[Entry], Entry], draft: Draft | None = None, copy: Copy | None = None
    ) -> tuple[Entry, bool]:
        store = self._store
        try:
            for attempt in range(ATTEMPTS):
                head = await store.head(change.id)
                change.check(head)
                state = step(head)
                files = draft if state.version != head.version else None
                entry: Entry | None = head
                if state.pinned_at and (state != head or change.pinned):
                    await self._pin(state, files)
                if state == head:
                    await store.settle(head)
                elif (entry := await store.append(head, state, files)) is None:
                    await asyncio.sleep(random.uniform(0, min(0.002 * 2**attempt, 1)))
                    continue
                assert entry
                if copy and entry.content and entry.content.digest == copy.key:
                    self._residents.label(copy, entry)
                return entry, head.content is None
            raise _contended(change.id)
        finally:
            # This undoes a pin that came to nothing.
            await self._pins.follow(store.last_seen(change.id) or Entry(id=change.id))

    async def _pin(self, state: Entry, draft: Draft | None) -> None:
        """Pin before the store says so, since a refusal must change nothing."""
        content, held = state.content, self._pins.held.get(state.id)
        assert content
        if held and held.key == content.digest:
            return
        self._pins.unpin(state.id)
        try:
            if draft:
                copy = await self._residents.hold_draft(content.digest, draft.path, content.bytes, wait=True)
            else:
                copy = await self._residents.hold([(state, 1.0)])
        except Problem as problem:
            if problem.code.startswith("host_memory"):
                raise Problem(409, "no_room_to_pin", problem.detail) from problem
            raise
        assert copy
        try:
            await self._pins.pin(state.id, copy)
        finally:
            self._residents.release_draft(copy)
