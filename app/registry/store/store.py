"""The store: for each id, a log whose entries are written put-if-absent. docs/store.md gives the format."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress

from cachetools import LRUCache
from msgspec.structs import replace

from loramux.app.common.errors import Problem
from loramux.app.registry.store.ids import decode_id, encode_id
from loramux.app.registry.store.layout import LAST, Attempt, attempts, entry_key, log_key, pin_key, witness_key
from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.ownership import raise_format
from loramux.app.registry.store.records import Damage, Entry, Kept, decode_entry, encode_entry, size_of
from loramux.app.registry.store.staging import StagedUpload

CACHED_HEADS = 65536
CACHED_VERSIONS = 16384  # a tag often names one that is not the head's
PARALLEL_READS = 32
_NUMBERED = re.compile(rf"(?:{LAST}\.)?([1-9][0-9]*)")


class Store:
    """The logs of all ids. An id's `head` is its last entry, which holds its whole state."""

    def __init__(self, objects: Objects, on_change: Callable[[Entry], None] = lambda entry: None) -> None:
        self.objects = objects
        self.uid = ""
        self.heads_seen: LRUCache[str, Entry] = LRUCache(CACHED_HEADS)
        self.checked_at: LRUCache[str, float] = LRUCache(CACHED_HEADS)  # when each of those was last the latest
        self._heard_of: LRUCache[str, int] = LRUCache(CACHED_HEADS)  # entries known to exist, whether or not read
        self._versions: LRUCache[tuple[str, int], Entry] = LRUCache(CACHED_VERSIONS)
        self._on_change = on_change

    async def entry(self, id: str, number: int) -> Entry | None:
        key = entry_key(id, number)
        data = await self.objects.read(key) if number else None
        if data is None:
            return None if number else Entry(id=id)
        try:
            entry = decode_entry(data)
        except ValueError as error:
            raise self._damaged(id, f"{key} cannot be read ({error})", number) from error
        if (entry.id, entry.number) != (id, number):
            raise self._damaged(id, f"{key} holds entry {entry.number} of {entry.id!r}", number)
        return entry

    async def written(self, id: str, number: int) -> Entry:
        """An entry that the log is known to have reached."""
        if entry := await self.entry(id, number):
            return entry
        raise self._damaged(id, f"{entry_key(id, number)} is missing", number)

    async def readable(self, id: str, numbers: Iterable[int]) -> Entry | None:
        """The first of these entries that is whole."""
        for number in numbers:
            with suppress(Damage):
                return await self.written(id, number)
        return None

    def last_seen(self, id: str) -> Entry | None:
        return self.heads_seen.get(id)

    async def head(self, id: str) -> Entry:
        """An id's last entry: at least as new as every change that had been answered when this was called."""
        seen, exists = self.heads_seen.get(id) or Entry(id=id), self.objects.exists
        if seen.number:
            witnessed, followed = await asyncio.gather(
                exists(witness_key(id, seen.number)), exists(entry_key(id, seen.number + 1))
            )
            if followed:
                self.hear_of(id, seen.number + 1)
            elif witnessed:
                return self._saw(seen)
        if (number := await self._find_end(id, seen.number)) == seen.number:
            return self._saw(seen)
        self.hear_of(id, number)
        return self._saw(await self.written(id, number))  # it holds the whole state, so no other need be whole

    def hear_of(self, id: str, number: int) -> int:
        """Remember that the log has reached this entry. Returns the latest that it is known to have reached."""
        latest = self._heard_of[id] = max(number, self._heard_of.get(id, 0))
        return latest

    async def _find_end(self, id: str, at_least: int) -> int:
        """The number of a log's last entry, whether or not that and those before it are still there."""

        async def numbers(after: str) -> set[int]:
            names = await self.objects.names(log_key(id), after)
            return {int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match}

        witnessed = await numbers(LAST)
        end = max({at_least, *witnessed})
        if not witnessed or await self.objects.exists(entry_key(id, end + 1)):
            end = max({end, *await numbers("")})
        if end and not witnessed:
            end = await self._end_by_files(id, end)
        if end and witnessed != {end}:
            with suppress(Problem):  # a full disk must not stop a read
                await self.objects.make_durable(entry_key(id, end))
                await self._witness(id, end, witnessed - {end})
        return end

    async def _end_by_files(self, id: str, end: int) -> int:
        """A log's last entries may be lost with their witness, and leave only their files.

        Logs of the first release never had witnesses, and are many at once, so files/ is not listed for those.
        """
        if (last := await self.readable(id, [end])) and last.versions is not None:
            async for names in self._folders("files", f"{encode_id(id)}.", f"{encode_id(id)}/"):
                for attempt in attempts(names):
                    if attempt.number > end and await self.proves_entry(attempt):
                        end = attempt.number
        return end

    async def proves_entry(self, attempt: Attempt) -> bool:
        """Whether its files show that its entry was written. Until then a note stays, which goes only after them."""
        objects = self.objects
        return not await objects.exists(f"pending/{attempt}") and bool(await objects.names(f"files/{attempt}"))

    async def _witness(self, id: str, number: int, earlier: Iterable[int]) -> None:
        await self.objects.note(witness_key(id, number))
        if await self.objects.exists(entry_key(id, number + 1)):  # its writer may have looked for ours too soon
            earlier = [*earlier, number]
        for old in filter(None, earlier):
            await self.objects.remove(witness_key(id, old))

    def _saw(self, entry: Entry) -> Entry:
        seen = self.heads_seen.get(entry.id)
        if entry.number:
            self.checked_at[entry.id] = time.monotonic()
        if seen and seen.number >= entry.number:
            return seen
        if seen and seen.content and seen.version in entry.kept:
            self._versions[seen.id, seen.version] = seen
        if entry.number:
            self.heads_seen[entry.id] = entry
            self._on_change(entry)
        return entry

    async def version(self, head: Entry, version: int) -> Entry:
        """An entry that holds this version, which `head` must keep."""
        if version == head.version and head.content:
            return head
        if found := self._versions.get((head.id, version)):
            return found
        # Entries that make no version, such as pins, push a version's entry past its own number.
        low, high = version, version + head.number - head.version
        while low <= high:
            middle = (low + high) // 2
            found = await self.readable(head.id, range(middle, high + 1))
            if found and found.content and found.version == version:
                self._versions[head.id, version] = found
                return found
            low, high = (found.number + 1, high) if found and found.version < version else (low, middle - 1)
        raise self._damaged(head.id, f"its log lacks version {version}")

    async def history(self, head: Entry) -> dict[int, Entry | Damage]:
        """An entry for each version that is kept, oldest first."""
        kept, entries = head.kept, []
        for start in range(0, len(kept), PARALLEL_READS):
            versions = kept[start : start + PARALLEL_READS]
            entries += await asyncio.gather(*(_or_damage(self.version(head, version)) for version in versions))
        return dict(zip(kept, entries, strict=True))

    async def kept(self, head: Entry) -> tuple[Kept, ...]:
        """The entry's `versions`, worked out from the log if it is an older one that has none."""
        if head.versions is not None:
            return head.versions
        return tuple(
            Kept(version, size_of(entry.files) if isinstance(entry, Entry) else 0, False)
            for version, entry in (await self.history(head)).items()
        )

    async def ids(self, prefix: str = "", after: str = "") -> AsyncIterator[list[str]]:
        """Every id that was ever registered, in order, a few at a time."""
        start = max(encode_id(prefix), after and encode_id(after) + "0")
        async for names in self._folders("ids", start, encode_id(prefix + "\x7f")):
            ids = list(filter(None, map(decode_id, names)))
            for first in range(0, len(ids), PARALLEL_READS):
                yield ids[first : first + PARALLEL_READS]

    async def _folders(self, prefix: str, start: str, end: str) -> AsyncIterator[list[str]]:
        while start < end and (names := await self.objects.folders(prefix, start)):
            yield [name for name in names if name < end]
            start = names[-1] + "0"  # the least of the digits

    async def heads(self, prefixes: list[str], after: str = "") -> AsyncGenerator[Entry | Damage, None]:
        """Of every id that was ever registered, in order. The prefixes are in order, and apart."""
        for prefix in prefixes:
            async for ids in self.ids(prefix, after):
                for head in await asyncio.gather(*(_or_damage(self.head(id)) for id in ids)):
                    yield head

    async def append(self, head: Entry, state: Entry, staged: StagedUpload | None = None) -> Entry | None:
        """Make `state` follow `head`, with `staged` as its files. None means that another writer got there first.

        The note under pending/ tells every replica's sweeper of what to free later: our files if we die, or the files
        and the memory of what we stop serving.
        """
        id, number, objects = head.id, head.number + 1, self.objects
        attempt = Attempt(id, number, writer := f"{int(time.time())}-{secrets.token_hex(6)}")
        retires = not set(head.kept) <= set(state.kept) or (head.content and not state.content)
        if state.format > 1:
            await raise_format(objects, state.format)
        try:
            if staged or retires:
                await objects.note(f"pending/{attempt}")
            if staged:
                await objects.make_durable(f"pending/{attempt}")  # files that outlast it would prove an entry
                state = replace(state, folder=str(attempt))
                await objects.publish(staged, f"files/{attempt}")
            if state.pinned_at == number:
                await objects.create(pin_key(id, number), b"")
        except Problem:
            await self._abandon(attempt)
            if await self.entry(id, number):  # we had lost, and a sweeper took the folder from under us
                return None
            raise
        entry = replace(state, number=number, writer=writer, time=time.time())
        # If this raises, the entry may yet appear: the folder stays until the sweeper has made sure.
        if not await objects.create(entry_key(id, number), encode_entry(entry)):
            winner = await self.entry(id, number)  # a client that retries a put can collide with itself
            if winner is None:  # S3 refuses a put while another is under way, and either may still land
                return None
            if winner.writer != writer:
                await self._abandon(attempt)
                return None
        self._saw(entry)
        with suppress(Problem):  # the next `head` witnesses it, and the sweeper removes the note
            await self._witness(id, number, [head.number])
            if staged and not retires:
                await objects.remove(f"pending/{attempt}")
        return entry

    async def _abandon(self, attempt: Attempt) -> None:
        with suppress(Problem):  # then the note stays, and the sweeper finishes
            await self.objects.remove_folder(f"files/{attempt}")
            await self.objects.remove(f"pending/{attempt}")

    async def make_durable(self, head: Entry) -> None:
        """Call before acknowledging an entry that another writer made."""
        await self.objects.make_durable(entry_key(head.id, head.number))

    def _damaged(self, id: str, cause: str, entry: int = 0) -> Damage:
        return Damage(self.objects.location, id, cause, entry)


async def _or_damage(read: Awaitable[Entry]) -> Entry | Damage:
    try:
        return await read
    except Damage as damage:
        return damage
