"""Changes to an id: content, tags, labels, pins, unloads and deletes. Each is made ready before the store hears."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import convert
from msgspec.structs import asdict, replace

from loramux.app.common.errors import Problem
from loramux.app.registry.cache.host_tier import HostEntry
from loramux.app.registry.cache.pins import Pins
from loramux.app.registry.cache.residents import Residents
from loramux.app.registry.changes import Change
from loramux.app.registry.metadata import newly_tagged
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.quotas import Quotas
from loramux.app.registry.sources.limits import is_weights
from loramux.app.registry.store.records import Content, Damage, Entry, File, Kept, digest_files, size_of
from loramux.app.registry.store.retention import retain
from loramux.app.registry.store.staging import StagedUpload
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.version_files import checkout, mend
from loramux.app.registry.versions import unknown_adapter

ATTEMPTS = 12
Step = Callable[[Entry], Awaitable[Entry]]  # from an id's last entry to its next state


class Outcome(NamedTuple):
    before: Entry
    after: Entry


def _with_pin(head: Entry, pinned: bool | None) -> Entry:
    return head if pinned is None else replace(head, pinned_at=(head.pinned_at or head.number + 1) if pinned else 0)


def _peft_files(content: Content) -> dict[str, File]:
    return {name: file for name, file in content.files.items() if name.startswith("adapter_")}


class RegistryWriter:
    """Each change is a `Step` that `_commit` appends to the id's log, again if another replica wrote first."""

    def __init__(self, store: Store, packer: Packer, residents: Residents, pins: Pins) -> None:
        self._store, self._packer, self._residents, self._pins = store, packer, residents, pins
        self._quotas = Quotas(store)

    async def register(self, change: Change, source: str, fill: Callable[[StagedUpload], Awaitable[None]]) -> Outcome:
        """Make what `fill` writes the id's current content."""
        change.check(head := await self._store.head(change.id))  # before any bytes move

        async def step(head: Entry) -> Entry:
            state = await self._with_content(change, head, content)
            await charge.admit(head, state)
            await self._check_whole(head, newly_tagged(head, state) - {state.version})
            return state

        async with self._store.objects.staging.stage() as staged, self._quotas.charge(change.scope, head) as charge:
            staged.charge = charge.stage
            await fill(staged)
            weights = [staged.path / name for name in staged.files if is_weights(name)]
            syncing = asyncio.gather(*map(self._store.objects.prepare, weights), return_exceptions=True)
            packed = None
            try:
                content = await self._inspect(staged, source, change.has_template)
                packed = await self._residents.hold_staged(change.id, content, staged.path, wait=False)
                for failure in filter(None, await syncing):
                    raise failure
                outcome = await self._commit(change, step, staged, packed)
                await charge.record(outcome.after)
                return outcome
            finally:
                self._packer.forget(staged.path)
                if packed:
                    self._residents.release(packed)
                await syncing

    async def amend(self, change: Change) -> Outcome:
        """Change the pin, tags and labels, with no new version."""

        async def step(head: Entry) -> Entry:
            if head.content is None:
                raise unknown_adapter(head)
            state = change.edits.apply(_with_pin(head, change.pinned))
            await charge.admit(head, state)
            await self._check_whole(head, newly_tagged(head, state))
            return state

        async with self._quotas.charge(change.scope, await self._store.head(change.id)) as charge:
            outcome = await self._commit(change, step)
            await charge.record(outcome.after)
            return outcome

    async def remove(self, change: Change, unload: bool) -> Outcome:
        """Stop serving the id. A delete takes all that it has, and an unload its untagged versions by a load route."""

        async def step(head: Entry) -> Entry:
            if not (head.content if unload else head.kept):
                raise unknown_adapter(head)
            state, tagged = replace(head, pinned_at=0, folder=None, content=None), head.tagged
            if not unload:
                return replace(state, tags={}, labels={}, revision=0).keeping([])
            return state.keeping([k for k in await self._store.kept(head) if not k.loaded or k.version in tagged])

        return await self._commit(change, step, despite_damage=not unload and change.if_match is None)

    async def _check_whole(self, head: Entry, versions: set[int]) -> None:
        """A tag must not send its requests to a version that is damaged."""
        for version in sorted(versions):
            try:
                async with checkout(self._store, await self._store.version(head, version)):
                    pass
            except Damage:
                if version in (await self._store.head(head.id)).kept:  # or else it was swept, and `head` is behind
                    raise

    async def _head(self, id: str, despite_damage: bool) -> Entry:
        try:
            return await self._store.head(id)
        except Damage as damage:
            if not despite_damage or not (number := damage.entry):
                raise
        # Its version is lost. Each takes an entry, so none that was given out is above the entry's number.
        earlier = await self._store.readable(id, range(number - 1, -1, -1))
        assert earlier
        return Entry(id=id, number=number, version=number, from_flag=earlier.from_flag)

    async def _inspect(self, staged: StagedUpload, source: str, has_template: bool) -> Content:
        summary = await self._packer.inspect(staged.path, keep=True)
        self._residents.check_fits(summary.bytes)
        used = {*summary.text_files, *summary.head_files}
        await staged.keep({name: name for name in staged.files if name.startswith("adapter_") or name in used})
        stored = {"digest": digest_files(staged.files), "files": staged.files, "created": datetime.now(UTC)}
        given = {"source": source, "has_template": has_template or summary.has_template}
        return convert(asdict(summary) | stored | given, Content)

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
                state = state.keeping([*kept[:-1], replace(kept[-1], loaded=False)])
            return change.edits.apply(state)
        new = Kept(head.version + 1, size_of(content.files), loaded)
        state = change.edits.apply(replace(state, version=new.version, content=content).keeping([*kept, new]))
        return await retain(self._store.objects, replace(state, revision=0))

    async def _was_replaced(self, head: Entry, content: Content) -> bool:
        """Older entries do not say what --adapter registered, so it may have been any content that they hold.

        That may lack side files which are stored now, so the flag's first start goes by the config and the weights.
        """
        first_start = len(head.from_flag) == 1
        for number in range(1, head.number + 1):
            entry = await self._store.readable(head.id, [number])
            if entry and entry.versions is not None:
                break
            if not (old := entry and entry.content):
                continue
            if old.digest == content.digest or (first_start and _peft_files(old) == _peft_files(content)):
                return head.content is None or head.content.digest not in (old.digest, content.digest)
        return False

    async def _commit(
        self,
        change: Change,
        step: Step,
        staged: StagedUpload | None = None,
        packed: HostEntry | None = None,
        despite_damage: bool = False,
    ) -> Outcome:
        async with self._pins.locks[change.id]:
            try:
                for attempt in range(ATTEMPTS):
                    change.check(head := await self._head(change.id, despite_damage))
                    if entry := await self._append(change, head, await step(head), staged):
                        if packed and entry.content and self._residents.key(entry.id, entry.content) == packed.key:
                            self._residents.label(packed, entry)
                        return Outcome(head, entry)
                    await asyncio.sleep(random.uniform(0, min(0.002 * 2**attempt, 1)))
                raise Problem("write_contention", f"Other replicas keep changing {change.id!r}. Repeat the request.")
            finally:
                # This undoes a pin that came to nothing.
                await self._pins.follow(self._store.last_seen(change.id) or Entry(id=change.id))

    async def _append(self, change: Change, head: Entry, state: Entry, staged: StagedUpload | None) -> Entry | None:
        """The id's last entry afterwards, or None if another writer got there first."""
        files = staged if state.version != head.version else None
        if staged and not files and head.files == staged.files:
            await mend(self._store, head, staged)
        if state.pinned_at and (files or change.pinned):
            await self._pin(state, files)
        if state != head:
            return await self._store.append(head, state, files)
        await self._store.make_durable(head)
        return head

    async def _pin(self, state: Entry, staged: StagedUpload | None) -> None:
        """Pin before the store says so, since a refusal must change nothing."""
        content, held = state.content, self._pins.held.get(state.id)
        assert content
        if held and held.key == self._residents.key(state.id, content):
            return
        self._pins.unpin(state.id)  # first, so that a swap needs room for only one of the two
        try:
            if staged:
                packed = await self._residents.hold_staged(state.id, content, staged.path, wait=True)
            else:
                packed = await self._residents.hold([(state, 1.0)])
        except Problem as problem:
            if problem.code.startswith("host_memory"):
                raise Problem("no_room_to_pin", problem.detail) from problem
            raise
        assert packed
        await self._pins.pin(state.id, packed)
