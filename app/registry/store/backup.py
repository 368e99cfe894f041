"""Copies a store that servers are using. The copy is a store, and has each id as it stood at one moment."""

import asyncio

import msgspec
from msgspec.structs import replace

from loramux.app.common.errors import Problem
from loramux.app.registry.store.check import Finding, Report
from loramux.app.registry.store.layout import entry_key, pin_key, witness_key
from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.ownership import SAMPLES, read_marker
from loramux.app.registry.store.records import FORMAT, MARKER, Damage, Entry, Marker, size_of
from loramux.app.registry.store.retention import RETENTION
from loramux.app.registry.store.store import PARALLEL_READS, Store
from loramux.app.registry.store.sweeper import hold_files
from loramux.app.registry.store.version_files import copy_out

HOLD = 600.0  # seconds for which an id's files are first held. That is doubled for as long as it proves too short
PARALLEL_IDS = 4


async def back_up(store: Store, marker: Marker, target: Objects) -> Report:
    """What is damaged in the store is reported, and is damaged in the copy too."""
    unfinished = msgspec.json.encode(replace(marker, format=FORMAT, unfinished=True))  # format 1 has no such field
    if await target.folders("ids", "") or not await target.create(MARKER, unfinished):
        raise Problem("store_exists", f"{target.location} holds a store or a backup already. Name a new place.")
    report = Report()
    copiers = asyncio.Semaphore(PARALLEL_IDS)

    async def copy(id: str) -> None:
        async with copiers:
            await _copy_id(store, id, target, report)

    async for ids in store.ids():
        for failure in await asyncio.gather(*map(copy, ids), return_exceptions=True):
            if failure:
                raise failure
    for key in RETENTION, SAMPLES:
        await _copy_key(store, key, target)
    marker = await read_marker(store.objects) or marker  # a tag that was copied may have raised its format
    await target.replace(MARKER, msgspec.json.encode(marker))
    return report


async def _copy_id(store: Store, id: str, target: Objects, report: Report) -> None:
    copied: dict[int, Entry] = {}
    seconds = HOLD
    try:
        while True:
            async with hold_files(store, id, seconds):
                head = await store.head(id)
                damaged = await _copy_versions(store, head, target, copied)
            if not damaged or set(damaged) <= set((await store.head(id)).kept):
                break
            seconds *= 2  # one was swept, so start again from the id's new state
    except Damage as damage:
        head, damaged = Entry(id=id, number=damage.entry), {}
        report.damaged.append(Finding(id, None, damage.cause))
    for version, entry in copied.items():
        if version in head.kept:
            report.add(entry)
        else:
            await target.remove_folder(f"files/{entry.folder}")
    report.adapters += bool(head.kept)
    report.damaged += [Finding(id, version, cause) for version, cause in damaged.items()]
    await _copy_log(store, head, target)


async def _copy_versions(store: Store, head: Entry, target: Objects, copied: dict[int, Entry]) -> dict[int, str]:
    """Adds to `copied`. Returns the versions that could not be read, with the causes."""
    damaged = {}
    for version in sorted(set(head.kept) - copied.keys()):
        try:
            entry = await store.version(head, version)
            async with target.staging.stage() as staged:
                target.staging.check_room(size_of(entry.files))  # it may be on the store's own disk
                await copy_out(store, entry, staged)
                await target.publish(staged, f"files/{entry.folder}")
            copied[version] = entry
        except Damage as damage:
            damaged[version] = damage.cause
    return damaged


async def _copy_log(store: Store, head: Entry, target: Objects) -> None:
    numbers = range(1, head.number + 1)
    for start in range(0, len(numbers), PARALLEL_READS):
        keys = (entry_key(head.id, number) for number in numbers[start : start + PARALLEL_READS])
        await asyncio.gather(*(_copy_key(store, key, target) for key in keys))
    if head.number:
        await target.create(witness_key(head.id, head.number), b"")
    if head.pinned_at:
        await target.create(pin_key(head.id, head.pinned_at), b"")


async def _copy_key(store: Store, key: str, target: Objects) -> None:
    if (data := await store.objects.read(key)) is not None:
        await target.create(key, data)
