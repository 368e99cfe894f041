"""Removes the files of retired versions and of writers that died. Any number of replicas may sweep at once.

It reads only pending/, so its cost follows recent writes and not the size of the store. Time decides when
files go, never whether: a folder is removed only once the log proves that no kept version can own it.
"""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager

import structlog

from loramux.app.registry.store.ids import encode_id
from loramux.app.registry.store.layout import Attempt, attempts
from loramux.app.registry.store.records import Damage
from loramux.app.registry.store.store import Store

log = structlog.get_logger()

_HOLD = re.compile(r"([0-9a-v]+)\.hold\.([0-9]+)-[0-9a-f]+")
WRITER_PATIENCE = 60  # a writer is given up after this many graces


async def sweep(store: Store, grace: float, watched: Container[str] = ()) -> None:
    """Also looks at the heads of `watched` ids that have changed, which is how a replica learns of a delete."""
    names, held = await store.objects.names("pending"), set()
    for hold in filter(None, map(_HOLD.fullmatch, names)):
        if int(hold[2]) > time.time():
            held.add(hold[1])
        else:
            await store.objects.remove(f"pending/{hold[0]}")
    for attempt in attempts(names):
        try:
            seen = store.last_seen(id := attempt.id)
            if id in watched and (seen is None or seen.number < attempt.number):
                await store.head(id)
            if encode_id(id) in held:
                continue
            try:
                done = await _finish(store, attempt, grace)
            except Damage:
                done = await _keep_only_history(store, id, grace)
            if done:
                await store.objects.remove(f"pending/{attempt}")
        except Damage as damage:
            log.warning("Cannot sweep an adapter", cause=damage.detail)
    await asyncio.to_thread(store.objects.staging.sweep, grace)


@asynccontextmanager
async def hold_files(store: Store, id: str, seconds: float) -> AsyncIterator[None]:
    """Asks every sweeper to leave an id's files alone. That lapses in time, as its caller may die."""
    key = f"pending/{encode_id(id)}.hold.{math.ceil(time.time() + seconds)}-{secrets.token_hex(6)}"
    await store.objects.note(key)
    try:
        yield
    finally:
        await store.objects.remove(key)


async def _finish(store: Store, attempt: Attempt, grace: float) -> bool:
    """Remove the files that an attempt has left or retired. False if it is too early."""
    id, number, writer = attempt
    if (age := time.time() - int(writer.partition("-")[0])) <= grace:
        return False
    entry = await store.entry(id, number)
    if entry is None:
        head = await store.head(id)
        if head.number < number:
            if age > WRITER_PATIENCE * grace and head.number == number - 1:
                await store.append(head, head)  # takes its place, so a writer that is merely slow must start again
            return False
        entry = await store.written(id, number)
    if entry.writer != writer:
        await store.make_durable(entry)
        await store.objects.remove_folder(f"files/{attempt}")
        return True
    if time.time() < entry.time + grace:  # replicas may still be reading what it retired
        return False
    await store.make_durable(entry)
    before = await store.written(id, number - 1)
    for version in set(before.kept) - set(entry.kept):
        await store.objects.remove_folder(f"files/{(await store.version(before, version)).folder}")
    return True


async def _keep_only_history(store: Store, id: str, grace: float) -> bool:
    """For a log that no longer tells what an entry retired. Only this lists files/."""
    head = await store.head(id)
    kept = set()
    for entry in (await store.history(head)).values():
        if isinstance(entry, Damage):
            return False  # its folder cannot be told from the others until it is retired too
        kept.add(entry.folder)
    if time.time() < head.time + grace:
        return False
    await store.make_durable(head)
    for attempt in attempts(await store.objects.names("files")):
        if attempt.id == id and attempt.number <= head.number and str(attempt) not in kept:
            await store.objects.remove_folder(f"files/{attempt}")
    return True
