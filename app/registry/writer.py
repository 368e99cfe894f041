"""Changes to an id: new content, pins, unloads and deletes. Each is made ready before the store hears of it."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from loramux.app.common.errors import Problem
from loramux.app.registry.cache.host_tier import Copy
from loramux.app.registry.cache.pins import Pins
from loramux.app.registry.cache.residents import Residents
from loramux.app.registry.changes import Change, unknown_adapter
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.quotas import Quotas
from loramux.app.registry.sources.limits import is_weights
from loramux.app.registry.store.records import Content, Entry, Kept, digest_files, size_of
from loramux.app.registry.store.retention import retain
from loramux.app.registry.store.staging import Draft
from loramux.app.registry.store.store import Damage, Store

ATTEMPTS = 12
Step = Callable[[Entry], Awaitable[Entry]]  # from an id's last entry to its next state


class Outcome(NamedTuple):
    before: Entry
    after: Entry


def _contended(id: str) -> Problem:
    return Problem("write_contention", f"Other replicas keep changing {id!r}. Repeat the request.")


def _with_pin(head: Entry, pinned: bool | None) -> Entry:
    return head if pinned is None else replace(head, pinned_at=(head.pinned_at or head.number + 1) if pinned else 0)


def _unserved(head: Entry, versions: list[Kept]) -> Entry:
    return replace(head, pinned_at=0, folder=None, content=None).keeping(versions)


class Writer:
    def __init__(
        self, store: Store, packer: Packer, residents: Residents, pins: Pins, lock: Callable[[str], asyncio.Lock]
    ) -> None:
        self._store, self._packer, self._residents, self._pins = store, packer, residents, pins
        self._lock, self._quotas = lock, Quotas(store)

    async def register(self, change: Change, source: str, fill: Callable[[Draft], Awaitable[None]]) -> Outcome:
        """Make what `fill` writes the id's current content."""
        change.check(head := await self._store.head(change.id))  # before any bytes move

        async def step(head: Entry) -> Entry:
            state = await self._with_content(change, head, content)
            await charge.admit(head, state)
            return state

        async with self._store.objects.staging.draft() as draft, self._quotas.charge(change.scope, head) as charge:
            draft.charge = charge.stage
            await fill(draft)
            weights = [draft.path / name for name in draft.files if is_weights(name)]
            syncing = asyncio.gather(*map(self._store.objects.prepare, weights), return_exceptions=True)
            copy = None
            try:
                content = await self._inspect(draft, source)
                copy = await self._residents.hold_draft(change.id, content, draft.path, wait=False)
                for failure in filter(None, await syncing):
                    raise failure
                async with self._lock(change.id):
                    outcome = await self._commit(change, step, draft, copy)
                await charge.record(outcome.after)
                return outcome
            finally:
                self._packer.forget(draft.path)
                if copy:
                    self._residents.release_draft(copy)
                await syncing

    async def set_pinned(self, change: Change) -> Outcome:
        async def step(head: Entry) -> Entry:
            if head.content is None:
                raise unknown_adapter(head)
            return _with_pin(head, change.pinned)

        async with self._lock(change.id):
            return await self._commit(change, step)

    async def unload(self, change: Change) -> Outcome:
        """Stop serving the id, and retire the versions that came by a load route."""

        async def step(head: Entry) -> Entry:
            if head.content is None:
                raise unknown_adapter(head)
            return _unserved(head, [kept for kept in await self._store.kept(head) if not kept.loaded])

        async with self._lock(change.id):
            return await self._commit(change, step)

    async def delete(self, change: Change) -> Outcome:
        async def step(head: Entry) -> Entry:
            if not head.kept:
                raise unknown_adapter(head)
            return _unserved(head, [])

        async with self._lock(change.id):
            try:
                return await self._commit(change, step)
            except Damage as damage:
                if change.if_match is not None or not (number := damage.entry):
                    raise
            # Its version is lost. Each takes an entry, so none that was given out is above the entry's number.
            earlier = await self._store.readable(change.id, range(number - 1, -1, -1))
            assert earlier
            lost = Entry(id=change.id, number=number, version=number, from_flag=earlier.from_flag)
            if entry := await self._store.append(lost, _unserved(lost, [])):
                await self._pins.follow(entry)
                return Outcome(lost, entry)
            raise _contended(change.id)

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

    async def _with_content(self, change: Change, head: Entry, content: Content) -> Entry:
        if change.origin == "fallback" and head.version:
            return head
        if change.origin == "flag":
            if content.digest in head.from_flag:
                return head
            head = replace(head, from_flag=(*head.from_flag, content.digest))
            if await self._was_replaced(head, content):
                return head
        state, kept = _with_pin(head, change.pinned), await self._store.kept(head)
        loaded = change.origin == "load"
        if content.same_as(head.content):
            if kept[-1].loaded and not loaded:  # now it has come by a PUT too
                return state.keeping([*kept[:-1], replace(kept[-1], loaded=False)])
            return state
        new = Kept(head.version + 1, size_of(content.files), loaded)
        versions = await retain(self._store.objects, [*kept, new])
        return replace(state, version=new.version, content=content).keeping(versions)

    async def _was_replaced(self, head: Entry, content: Content) -> bool:
        """Older entries do not say what --adapter registered, so it may have been any content that they hold."""
        if head.content and head.content.digest == content.digest:
            return False
        for number in range(1, head.number + 1):
            entry = await self._store.readable(head.id, [number])
            if entry and entry.versions is not None:
                break
            if entry and entry.content and entry.content.digest == content.digest:
                return True
        return False

    async def _commit(
        self, change: Change, step: Step, draft: Draft | None = None, copy: Copy | None = None
    ) -> Outcome:
        store = self._store
        try:
            for attempt in range(ATTEMPTS):
                head = await store.head(change.id)
                change.check(head)
                state = await step(head)
                files = draft if state.version != head.version else None
                if draft and not files and head.content and head.content.files == draft.files:
                    await store.mend(head, draft)
                entry: Entry | None = head
                if state.pinned_at and (files or change.pinned):
                    await self._pin(state, files)
                if state == head:
                    await store.settle(head)
                elif (entry := await store.append(head, state, files)) is None:
                    await asyncio.sleep(random.uniform(0, min(0.002 * 2**attempt, 1)))
                    continue
                assert entry
                if copy and entry.content and self._residents.key(entry.id, entry.content) == copy.key:
                    self._residents.label(copy, entry)
                return Outcome(head, entry)
            raise _contended(change.id)
        finally:
            # This undoes a pin that came to nothing.
            await self._pins.follow(store.last_seen(change.id) or Entry(id=change.id))

    async def _pin(self, state: Entry, draft: Draft | None) -> None:
        """Pin before the store says so, since a refusal must change nothing."""
        content, held = state.content, self._pins.held.get(state.id)
        assert content
        if held and held.key == self._residents.key(state.id, content):
            return
        self._pins.unpin(state.id)
        try:
            if draft:
                copy = await self._residents.hold_draft(state.id, content, draft.path, wait=True)
            else:
                copy = await self._residents.hold([(state, 1.0)])
        except Problem as problem:
            if problem.code.startswith("host_memory"):
                raise Problem("no_room_to_pin", problem.detail) from problem
            raise
        assert copy
        try:
            await self._pins.pin(state.id, copy)
        finally:
            self._residents.release_draft(copy)
