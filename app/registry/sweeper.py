"""Removes the files of retired versions and of writers that died. Any number of replicas may sweep at once.

It reads only pending/, so its cost follows recent writes and not the size of the store. Time decides when
files go, never whether: a folder is removed only once the log proves that no kept version can own it.
"""

import asyncio
import re
import time
from collections.abc import Container

import structlog

from loramux.app.registry.ids import decode_id
from loramux.app.registry.store import Damage, Store

log = structlog.get_logger()

_ATTEMPT = re.compile(r"([0-9a-v]+)\.([1-9][0-9]*)\.(([0-9]+)-[0-9a-f]+)")
WRITER_PATIENCE = 60  # a writer is given up after this many graces


async def sweep(store: Store, grace: float, watched: Container[str] = ()) -> None:
    """Also looks at the heads of `watched` ids that have changed, which is how a replica learns of a delete."""
    for name in await store.objects.names("pending"):
        match = _ATTEMPT.fullmatch(name)
        if not match or not (id := decode_id(match[1])):
            continue
        number, writer, age = int(match[2]), match[3], time.time() - int(match[4])
        try:
            seen = store.last_seen(id)
            if id in watched and (seen is None or seen.number < number):
                await store.head(id)
            try:
                done = age > grace and await _finish(store, id, number, writer, name, age, grace)
            except Damage:
                done = await _keep_only_history(store, id, grace)
            if done:
                await store.objects.remove(f"pending/{name}")
        except Damage as damage:
            log.warning("Cannot sweep an adapter", cause=damage.detail)
    await asyncio.to_thread(store.objects.staging.sweep, grace)


async def _finish(store: Store, id: str, number: int, writer: str, folder: str, age: float, grace: float) -> bool:
    entry = await store.entry(id, number)
    if entry is None:
        if age > WRITER_PATIENCE * grace and (head := await store.head(id)).number == number - 1:
            await store.append(head, head)  # takes the entry's place, so a writer that is merely slow must start again
        return False
    if entry.writer != writer:
        await store.settle(entry)
        await store.objects.remove_folder(f"files/{folder}")
        return True
    if time.time() < entry.time + grace:  # replicas may still be reading what it retired
        return False
    await store.settle(entry)
    before = await store.entry(id, number - 1)
    for version in range(before.oldest, entry.oldest) if before else ():
        assert before
        await store.objects.remove_folder(f"files/{(await store.version(before, version)).folder}")
    return True


async def _keep_only_history(store: Store, id: str, grace: float) -> bool:
    """For a log that no longer tells what an entry retired. Only this lists files/."""
    head = await store.head(id)
    kept = {entry.folder for entry in await store.history(head)}
    if time.time() < head.time + grace:
        return False
    await store.settle(head)
    for name in await store.objects.names("files"):
        match = _ATTEMPT.fullmatch(name)
        if match and decode_id(match[1]) == id and int(match[2]) <= head.number and name not in kept:
            await store.objects.remove_folder(f"files/{name}")
    return True
