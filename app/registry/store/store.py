"""The store: for each id, a log whose entries are written put-if-absent. docs/store.md gives the format."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
from msgspec.structs import replace

from loramux.app.common.errors import Problem
from loramux.app.common.recent import Recent
from loramux.app.registry.store.hashes import Altered, describe_bytes
from loramux.app.registry.store.ids import decode_id, encode_id
from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.records import MARKER, Entry, Kept, decode_entry, seal, size_of
from loramux.app.registry.store.staging import Draft

log = structlog.get_logger()

CACHED_HEADS = 65536
CACHED_VERSIONS = 4096
CHECK_TIMEOUT = 2.0  # seconds that a request waits for the store before it takes the version last seen
PARALLEL_READS = 32
LAST = "last"  # an empty ids/ID/last.N witnesses that the log has reached entry N
_NUMBERED = re.compile(rf"(?:{LAST}\.)?([1-9][0-9]*)")


class Damage(Problem):
    """Something of one id's is missing from the store, or is not what was written."""

    def __init__(self, location: str, id: str, cause: str, entry: int = 0, folder: str | None = None) -> None:
        remedy = "register the same files again" if folder else "delete the adapter and register it again"
        detail = f"Adapter {id!r} is damaged in the store at {location}: {cause}."
        super().__init__("store_damaged", f"{detail} Restore that from a backup, or {remedy}.")
        self.id, self.cause = id, cause
        self.entry = entry  # its number, if it is an entry of the log that cannot be read
        self.folder = folder  # if it is a version's files


def entry_key(id: str, number: int) -> str:
    return f"ids/{encode_id(id)}/{number}"


def witness_key(id: str, number: int) -> str:
    return f"ids/{encode_id(id)}/{LAST}.{number}"


class Store:
    def __init__(self, objects: Objects, on_change: Callable[[Entry], None] = lambda entry: None) -> None:
        self.objects = objects
        self.uid = ""
        self.reachable = True
        self.stale_reads = 0  # requests given the version last seen, as the store did not answer
        self.ask_others: Callable[[str], Awaitable[int]] | None = None  # for the latest entry of an id that they know
        self._on_change = on_change
        self._heads: Recent[str, Entry] = Recent(CACHED_HEADS)
        self._versions: Recent[tuple[str, int], Entry] = Recent(CACHED_VERSIONS)
        self._unread: Recent[str, int] = Recent(CACHED_HEADS)  # entries that are known to exist, and were not read

    async def entry(self, id: str, number: int) -> Entry | None:
        key = entry_key(id, number)
        data = await self.objects.read(key) if number else None
        if data is None:
            return None if number else Entry(id=id)
        try:
            entry = decode_entry(data)
        except ValueError as error:
            raise self.damaged(id, f"{key} cannot be read ({error})", number) from error
        if (entry.id, entry.number) != (id, number):
            raise self.damaged(id, f"{key} holds entry {entry.number} of {entry.id!r}", number)
        return entry

    async def written(self, id: str, number: int) -> Entry:
        """An entry that the log is known to have reached."""
        if entry := await self.entry(id, number):
            return entry
        raise self.damaged(id, f"{entry_key(id, number)} is missing", number)

    async def readable(self, id: str, numbers: Iterable[int]) -> Entry | None:
        """The first of these entries that is whole."""
        for number in numbers:
            with suppress(Damage):
                return await self.written(id, number)
        return None

    def last_seen(self, id: str) -> Entry | None:
        return self._heads.get(id)

    def all_seen(self) -> dict[str, int]:
        return {id: head.number for id, head in self._heads.items()}

    async def head(self, id: str) -> Entry:
        """An id's last entry: at least as new as every change that had been answered when this was called."""
        seen, exists = self._heads.get(id) or Entry(id=id), self.objects.exists
        if seen.number:
            witnessed, followed = await asyncio.gather(
                exists(witness_key(id, seen.number)), exists(entry_key(id, seen.number + 1))
            )
            if witnessed and not followed:
                return self._saw(seen)
        number = await self._find_end(id, seen.number)
        if number == seen.number:
            return self._saw(seen)
        try:
            return self._saw(await self.written(id, number))  # it holds the whole state, so no other need be whole
        except Problem:
            self._unread.keep(id, number)
            raise

    async def _find_end(self, id: str, at_least: int) -> int:
        """The number of a log's last entry, whether or not that and those before it are still there."""

        async def numbers(after: str) -> set[int]:
            names = await self.objects.names(f"ids/{encode_id(id)}", after)
            return {int(match[1]) for match in map(_NUMBERED.fullmatch, names) if match}

        witnessed = await numbers(LAST)
        end = max({at_least, *witnessed})
        if not witnessed or await self.objects.exists(entry_key(id, end + 1)):
            end = max({end, *await numbers("")})
        if end and witnessed != {end}:
            with suppress(Problem):  # a full disk must not stop a read
                await self.objects.settle(entry_key(id, end))
                await self._witness(id, end, witnessed - {end})
        return end

    async def _witness(self, id: str, number: int, earlier: Iterable[int]) -> None:
        await self.objects.note(witness_key(id, number))
        if await self.objects.exists(entry_key(id, number + 1)):  # its writer may have looked for ours too soon
            earlier = [*earlier, number]
        for old in filter(None, earlier):
            await self.objects.remove(witness_key(id, old))

    async def head_or_last_seen(self, id: str) -> Entry:
        """For requests. In an outage only the first ones wait; `probe` finds its end."""
        seen = self._heads.get(id)
        if self.reachable or seen is None:
            try:
                async with asyncio.timeout(CHECK_TIMEOUT if seen else 5 * CHECK_TIMEOUT):
                    return await self.head(id)
            except TimeoutError:
                detail = f"The store at {self.objects.location} does not answer. Check it, and repeat."
                problem = Problem("store_unreachable", detail)
            except Problem as error:
                if error.code != "store_unreachable":
                    raise
                problem = error
            if self.reachable:
                log.warning("The store is unreachable: serving the versions last seen", cause=problem.detail)
            self.reachable = False
            if seen is None:
                raise problem
        latest = max(await self.ask_others(id) if self.ask_others else 0, self._unread.get(id, 0))
        seen = self._heads.get(id, seen)
        if latest > seen.number:
            self._unread.keep(id, latest)
            detail = f"Adapter {id!r} has changed, and this replica cannot reach the store at {self.objects.location}."
            raise Problem("store_unreachable", f"{detail} Ask another replica, or check the store.")
        self.stale_reads += 1
        return seen

    async def probe(self) -> None:
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                if await self.objects.read(MARKER):
                    self._reached()

    def _reached(self) -> None:
        if not self.reachable:
            log.info("The store is reachable again", stale_reads=self.stale_reads)
        self.reachable = True

    def _saw(self, entry: Entry) -> Entry:
        self._reached()
        seen = self._heads.get(entry.id)
        if seen and seen.number >= entry.number:
            return self._heads.keep(entry.id, seen)
        if seen and seen.content and seen.version in entry.kept:
            self._versions.keep((seen.id, seen.version), seen)
        if entry.number:
            self._heads.keep(entry.id, entry)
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
                return self._versions.keep((head.id, version), found)
            low, high = (found.number + 1, high) if found and found.version < version else (low, middle - 1)
        raise self.damaged(head.id, f"its log lacks version {version}")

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
            Kept(version, size_of(entry.content.files) if isinstance(entry, Entry) and entry.content else 0, False)
            for version, entry in (await self.history(head)).items()
        )

    async def ids(self, prefix: str = "", after: str = "") -> AsyncIterator[list[str]]:
        """Every id that was ever registered, in order, a few at a time."""
        start, end = max(encode_id(prefix), after and encode_id(after) + "0"), encode_id(prefix + "\x7f")
        while start < end and (names := await self.objects.folders("ids", start)):
            ids = [id for name in names if name < end and (id := decode_id(name))]
            for first in range(0, len(ids), PARALLEL_READS):
                yield ids[first : first + PARALLEL_READS]
            start = names[-1] + "0"  # the least of the digits

    async def heads(self, prefixes: list[str], after: str = "") -> AsyncGenerator[Entry | Damage, None]:
        """Of every id that was ever registered, in order. The prefixes are in order, and apart."""
        for prefix in prefixes:
            async for ids in self.ids(prefix, after):
                for head in await asyncio.gather(*(_or_damage(self.head(id)) for id in ids)):
                    yield head

    async def append(self, head: Entry, state: Entry, draft: Draft | None = None) -> Entry | None:
        """Make `state` follow `head`, with the draft as its folder. None means that another writer got there first.

        The note under pending/ tells the sweeper of files to remove later: ours if we die, or those that we retire.
        """
        id, number, objects = head.id, head.number + 1, self.objects
        writer = f"{int(time.time())}-{secrets.token_hex(6)}"
        attempt = f"{encode_id(id)}.{number}.{writer}"
        retires = not set(head.kept) <= set(state.kept)
        try:
            if draft or retires:
                await objects.note(f"pending/{attempt}")
            if draft:
                state = replace(state, folder=attempt)
                await objects.publish(draft, f"files/{attempt}")
            if state.pinned_at == number:
                await objects.create(f"pinned/{encode_id(id)}.{number}", b"")
        except Problem:
            await self._abandon(attempt)
            if await self.entry(id, number):  # we had lost, and a sweeper took the folder from under us
                return None
            raise
        entry = replace(state, number=number, writer=writer, time=time.time())
        # If this raises, the entry may yet appear: the folder stays until the sweeper has made sure.
        if not await objects.create(entry_key(id, number), seal(entry)):
            winner = await self.entry(id, number)  # a client that retries a put can collide with itself
            if winner is None:  # S3 refuses a put while another is under way, and either may still land
                return None
            if winner.writer != writer:
                await self._abandon(attempt)
                return None
        self._saw(entry)
        with suppress(Problem):  # the next reader witnesses it, and the sweeper removes the note
            await self._witness(id, number, [head.number])
            if draft and not retires:
                await objects.remove(f"pending/{attempt}")
        return entry

    async def _abandon(self, attempt: str) -> None:
        with suppress(Problem):  # then the note stays, and the sweeper finishes
            await self.objects.remove_folder(f"files/{attempt}")
            await self.objects.remove(f"pending/{attempt}")

    async def settle(self, head: Entry) -> None:
        """Call before acknowledging an entry that another writer made."""
        await self.objects.settle(entry_key(head.id, head.number))

    @asynccontextmanager
    async def checkout(self, entry: Entry) -> AsyncIterator[Path]:
        assert entry.content
        try:
            async with self.objects.checkout(f"files/{entry.folder}", entry.content.files) as folder:
                yield folder
        except Altered as altered:
            raise self._altered(entry, str(altered)) from None

    async def copy_out(self, entry: Entry, draft: Draft) -> None:
        assert entry.content
        async with self.checkout(entry) as folder:
            for name, file in entry.content.files.items():
                try:
                    await draft.copy_path(name, folder / name)
                except Problem as problem:
                    if not isinstance(problem.__cause__, FileNotFoundError):  # or else it was swept just now
                        raise
                if draft.files.get(name) != file:
                    raise self._altered(entry, name)

    async def mend(self, entry: Entry, draft: Draft) -> None:
        """Put the draft's files, which are the entry's, in place of the stored ones if those are damaged."""
        try:
            async with self.checkout(entry):
                return
        except Damage as damage:
            await self.objects.publish(draft, f"files/{entry.folder}")
            log.warning("Mended an adapter's files", id=entry.id, version=entry.version, cause=damage.cause)
        if entry.version not in (head := await self.head(entry.id)).kept:  # the sweeper may have been there already
            await self.settle(head)
            await self.objects.remove_folder(f"files/{entry.folder}")

    async def read_file(self, entry: Entry, name: str) -> bytes:
        assert entry.content
        data = await self.objects.read(f"files/{entry.folder}/{name}")
        if data is None or await asyncio.to_thread(describe_bytes, data) != entry.content.files[name]:
            raise self._altered(entry, name)
        return data

    def _altered(self, entry: Entry, name: str) -> Damage:
        cause = f"files/{entry.folder}/{name} is missing or altered"
        return Damage(self.objects.location, entry.id, cause, folder=entry.folder)

    def damaged(self, id: str, cause: str, entry: int = 0) -> Damage:
        return Damage(self.objects.location, id, cause, entry)


async def _or_damage(read: Awaitable[Entry]) -> Entry | Damage:
    try:
        return await read
    except Damage as damage:
        return damage
