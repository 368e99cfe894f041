"""Reads all that a store keeps against its hashes and checksums. Servers may be using the store meanwhile."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from loramux.app.registry.store.base_samples import KnownBase
from loramux.app.registry.store.layout import attempts, entry_key
from loramux.app.registry.store.ownership import SAMPLES
from loramux.app.registry.store.records import Damage, Entry, size_of, unseal
from loramux.app.registry.store.retention import RETENTION, Retention
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.version_files import checkout


@dataclass
class Finding:
    id: str | None  # None for a file of the store's own
    version: int | None
    cause: str


@dataclass
class Report:
    """What was found whole, and what was not."""

    adapters: int = 0
    versions: int = 0
    bytes: int = 0
    damaged: list[Finding] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        self.versions += 1
        self.bytes += size_of(entry.files)


async def check_store(store: Store) -> Report:
    report = Report()
    kinds: dict[str, type[object]] = {RETENTION: Retention, SAMPLES: KnownBase}
    for key, kind in kinds.items():
        try:
            if (data := await store.objects.read(key)) is not None:
                unseal(data, kind)
        except ValueError as error:
            report.damaged.append(Finding(None, None, f"{key} cannot be read ({error})"))
    async for ids in store.ids():
        await asyncio.gather(*(_check_id(store, id, report) for id in ids))
    await _check_orphans(store, report)
    report.damaged.sort(key=lambda finding: (finding.id or "", finding.version or 0))
    return report


async def _check_orphans(store: Store, report: Report) -> None:
    """Files that were written for an entry past a log's end show that it is lost, even if its witness is too."""
    for attempt in attempts(await store.objects.names("files")):
        id, number, _ = attempt
        if (seen := store.last_seen(id)) and seen.number >= number:
            continue
        with suppress(Damage):  # that has been reported
            if await store.proves_entry(attempt) and (await store.head(id)).number < number:
                report.damaged.append(Finding(id, None, f"{entry_key(id, number)} is missing, but its files are there"))


async def _check_id(store: Store, id: str, report: Report) -> None:
    """Only entries that hold a kept version count: nothing is read from the others again."""
    try:
        head = await store.head(id)
        report.adapters += bool(head.kept)
        for version in head.kept:
            try:
                async with checkout(store, entry := await store.version(head, version)):
                    pass
                report.add(entry)
            except Damage as damage:
                if version in (await store.head(id)).kept:  # or else it was retired and swept meanwhile
                    report.damaged.append(Finding(id, version, damage.cause))
    except Damage as damage:
        report.damaged.append(Finding(id, None, damage.cause))
