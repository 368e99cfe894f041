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

from loramux.app.registry.store.ids import decode_id, encode_id
from loramux.app.registry.store.store import Damage, Store

log = structlog.get_logger()

ATTEMPT = re.compile(r"([0-9a-v]+)\.([1-9][0-9]*)\.(([0-9]+)-[0-9a-f]+)")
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
    for name in names:
        match = ATTEMPT.fullmatch(name)
        if not match or not (id := decode_id(match[1])):
            continue
        number, writer, age = int(match[2]), match[3], time.time() - int(match[4])
        try:
            seen = store.last_seen(id)
            if id in watched and (seen is None or seen.number < number):
                await store.head(id)
            if match[1] in held:
                continue
            try:
                done = age > grace and await _finish(store, id, number, writer, name, age, grace)
            except Damage:
                done = await _keep_only_history(store, id, grace)
            if done:
                await store.objects.remove(f"pending/{name}")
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


async def _finish(store: Store, id: str, number: int, writer: str, folder: str, age: float, grace: float) -> bool:
    entry = await store.entry(id, number)
    if entry is None:
        head = await store.head(id)
        if head.number < number:
            if age > WRITER_PATIENCE * grace and head.number == number - 1:
                await store.append(head, head)  # takes its place, so a writer that is merely slow must start again
            return False
        entry = await store.written(id, number)
    if entry.writer != writer:
        await store.settle(entry)
        await store.objects.remove_folder(f"files/{folder}")
        return True
    if time.time() < entry.time + grace:  # replicas may still be reading what it retired
        return False
    await store.settle(entry)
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
    await store.settle(head)
    for name in await store.objects.names("files"):
        match = ATTEMPT.fullmatch(name)
        if match and decode_id(match[1]) == id and int(match[2]) <= head.number and name not in kept:
            await store.objects.remove_folder(f"files/{name}")
    return True
