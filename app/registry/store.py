"""The store: for each id, a gapless log whose entries are written put-if-absent. docs/store.md gives the format."""

import asyncio
import secrets
import time
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from loramux.app.errors import Problem
from loramux.app.recent import Recent
from loramux.app.registry.ids import decode_id, encode_id
from loramux.app.registry.objects import Objects
from loramux.app.registry.records import FORMAT, MARKER, Base, Entry, Marker
from loramux.app.registry.staging import Draft, describe_bytes

log = structlog.get_logger()

CACHED_HEADS = 65536
CACHED_VERSIONS = 4096
CHECK_TIMEOUT = 2.0  # seconds that a request waits for the store before it takes the version last seen
PARALLEL_READS = 32


class Damage(Problem):
    """Something of one id's is missing from the store, or is not what was written."""

    def __init__(self, location: str, id: str, cause: str, entry: int = 0) -> None:
        remedy = "Restore that from a backup, or delete the adapter and register it again."
        super().__init__(
            503, "store_damaged", f"Adapter {id!r} is damaged in the store at {location}: {cause}. {remedy}"
        )
        self.id = id
        self.entry = entry  # its number, if it is an entry of the log that cannot be read


class Store:
    def __init__(self, objects: Objects, on_change: Callable[[Entry], None] = lambda entry: None) -> None:
        self.objects = objects
        self.uid = ""
        self.reachable = True
        self.stale_reads = 0  # requests given the version last seen, as the store did not answer
        self._on_change = on_change
        self._heads: Recent[str, Entry] = Recent(CACHED_HEADS)
        self._versions: Recent[tuple[str, int], Entry] = Recent(CACHED_VERSIONS)

    async def open(self, base: Base) -> None:
        """Claim an empty store for this base, or check that it is this base's."""
        place = self.objects.location
        while (data := await self.objects.read(MARKER)) is None:
            mine = msgspec.json.encode(Marker(FORMAT, secrets.token_hex(8), base))
            if not await self.objects.create(MARKER, mine):
                await asyncio.sleep(0.1)  # another replica is making it
            elif await self.objects.create(MARKER, mine):
                await self.objects.remove(MARKER)
                detail = f"The server of {place} ignores put-if-absent, so it could lose versions. Upgrade it."
                raise Problem(409, "store_unfit", detail)
        try:
            found = msgspec.json.decode(data, type=dict[str, Any]).get("format")
            if isinstance(found, int) and found != FORMAT:
                detail = f"The store at {place} has format {found}, and this loramux reads {FORMAT}. Upgrade loramux."
                raise Problem(409, "store_format", detail)
            marker = msgspec.json.decode(data, type=Marker)
        except msgspec.DecodeError as error:
            detail = f"{place}/{MARKER} is not a loramux store's ({error}). Name another --store."
            raise Problem(409, "store_format", detail) from error
        if marker.base.fingerprint != base.fingerprint:
            raise Problem(
                409,
                "store_of_another_base",
                f"The store at {place} holds adapters for another base model: {marker.base.name!r} (fingerprint "
                f"{marker.base.fingerprint[:16]}), not {base.name!r} ({base.fingerprint[:16]}). "
                "Serve that model, or name another --store.",
            )
        self.uid = marker.uid

    async def entry(self, id: str, number: int) -> Entry | None:
        key = f"ids/{encode_id(id)}/{number}"
        data = await self.objects.read(key) if number else None
        if data is None:
            return None if number else Entry(id=id)
        try:
            entry = msgspec.json.decode(data, type=Entry)
        except msgspec.DecodeError as error:
            raise self.damaged(id, f"{key} cannot be read ({error})", number) from error
        if (entry.id, entry.number) != (id, number):
            raise self.damaged(id, f"{key} holds entry {entry.number} of {entry.id!r}", number)
        return entry

    def last_seen(self, id: str) -> Entry | None:
        return self._heads.get(id)

    async def head(self, id: str) -> Entry:
        """An id's last entry: at least as new as every change that had been answered when this was called."""
        seen = self._heads.get(id) or Entry(id=id)
        last: Entry | Damage = seen
        present, absent = seen.number, 0
        while present + 1 != absent:  # doubles the distance covered, and then bisects
            number = (present + absent) // 2 if absent else present + max(present - seen.number, 1)
            try:
                found: Entry | Damage | None = await self.entry(id, number)
            except Damage as damage:  # each entry holds the whole state, so only the last must be readable
                found = damage
            if found:
                last, present = found, number
            else:
                absent = number
        if isinstance(last, Damage):
            raise last
        return self._saw(last)

    async def head_or_last_seen(self, id: str) -> Entry:
        """For requests. In an outage only the first ones wait; `probe` finds its end."""
        seen = self._heads.get(id)
        if self.reachable or seen is None:
            try:
                async with asyncio.timeout(CHECK_TIMEOUT if seen else 5 * CHECK_TIMEOUT):
                    return await self.head(id)
            except TimeoutError:
                detail = f"The store at {self.objects.location} does not answer. Check it, and repeat."
                problem = Problem(503, "store_unreachable", detail)
            except Problem as error:
                if error.code != "store_unreachable":
                    raise
                problem = error
            if self.reachable:
                log.warning("The store is unreachable: serving the versions last seen", cause=problem.detail)
            self.reachable = False
            if seen is None:
                raise problem
        self.stale_reads += 1
        return self._heads.get(id, seen)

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
        if seen and seen.content and seen.version >= entry.oldest:
            self._versions.keep((seen.id, seen.version), seen)
        if entry.number:
            self._heads.keep(entry.id, entry)
            self._on_change(entry)
        return entry

    async def version(self, head: Entry, version: int) -> Entry:
        """An entry that holds this version, which `head` must keep."""
        if version == head.version:
            return head
        found = self._versions.get((head.id, version))
        # Entries that make no version, such as pins, push a version's entry past its own number.
        low, high = version, version + head.number - head.version
        while found is None or found.version != version:
            middle = (low + high) // 2
            found = await self.entry(head.id, middle) if low <= high else None
            if found is None:
                raise self.damaged(head.id, f"its log lacks version {version}")
            low, high = (middle + 1, high) if found.version < version else (low, middle - 1)
        return self._versions.keep((head.id, version), found)

    async def history(self, head: Entry) -> list[Entry]:
        """One entry for each version that is kept, oldest first."""
        kept = range(head.oldest, head.version + 1)
        entries: list[Entry] = []
        for start in range(0, len(kept), PARALLEL_READS):
            entries += await asyncio.gather(*(self.version(head, n) for n in kept[start : start + PARALLEL_READS]))
        return entries

    async def page(self, prefixes: list[str], after: str, limit: int) -> tuple[list[Entry | Damage], bool]:
        """The heads of registered ids in order, and whether more follow. The prefixes are in order, and apart."""
        names = await self.objects.names("ids")

        def select() -> list[str]:
            names.sort()
            first, selected = bisect_right(names, encode_id(after)), []
            for prefix in prefixes:
                start, end = (bisect_left(names, encode_id(bound)) for bound in (prefix, prefix + "\x7f"))
                selected += names[max(first, start) : end]
            return selected

        async def read(id: str) -> Entry | Damage | None:
            try:
                head = await self.head(id)
            except Damage as damage:
                return damage
            return head if head.content else None

        names = await asyncio.to_thread(select)
        heads: list[Entry | Damage] = []
        for start in range(0, len(names), PARALLEL_READS):
            ids = filter(None, map(decode_id, names[start : start + PARALLEL_READS]))
            heads += filter(None, await asyncio.gather(*map(read, ids)))
            if len(heads) > limit:
                break
        return heads[:limit], len(heads) > limit

    async def append(self, head: Entry, state: Entry, draft: Draft | None = None) -> Entry | None:
        """Make `state` follow `head`, with the draft as its folder. None means that another writer got there first.

        The note under pending/ tells the sweeper of files to remove later: ours if we die, or those that we retire.
        """
        id, number, objects = head.id, head.number + 1, self.objects
        writer = f"{int(time.time())}-{secrets.token_hex(6)}"
        attempt = f"{encode_id(id)}.{number}.{writer}"
        retires = state.oldest > head.oldest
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
        if not await objects.create(f"ids/{encode_id(id)}/{number}", msgspec.json.encode(entry)):
            winner = await self.entry(id, number)  # a client that retries a put can collide with itself
            if winner is None:  # S3 refuses a put while another is under way, and either may still land
                return None
            if winner.writer != writer:
                await self._abandon(attempt)
                return None
        self._saw(entry)
        if draft and not retires:
            with suppress(Problem):
                await objects.remove(f"pending/{attempt}")
        return entry

    async def _abandon(self, attempt: str) -> None:
        with suppress(Problem):  # then the note stays, and the sweeper finishes
            await self.objects.remove_folder(f"files/{attempt}")
            await self.objects.remove(f"pending/{attempt}")

    async def settle(self, head: Entry) -> None:
        """Call before acknowledging an entry that another writer made."""
        await self.objects.settle(f"ids/{encode_id(head.id)}/{head.number}")

    @asynccontextmanager
    async def checkout(self, entry: Entry) -> AsyncIterator[Path]:
        assert entry.content
        async with self.objects.checkout(f"files/{entry.folder}", entry.content.files) as folder:
            if folder is None:
                raise self.damaged(entry.id, f"files/{entry.folder} is missing or altered")
            yield folder

    async def read_file(self, entry: Entry, name: str) -> bytes:
        assert entry.content
        key = f"files/{entry.folder}/{name}"
        data = await self.objects.read(key)
        if data is None or await asyncio.to_thread(describe_bytes, data) != entry.content.files[name]:
            raise self.damaged(entry.id, f"{key} is missing or altered")
        return data

    def damaged(self, id: str, cause: str, entry: int = 0) -> Damage:
        return Damage(self.objects.location, id, cause, entry)
