"""A stored version's files. Every read checks them against their hashes, and raises Damage."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

from loramux.app.common.errors import Problem
from loramux.app.registry.store.hashes import Altered, describe_bytes
from loramux.app.registry.store.records import Damage, Entry
from loramux.app.registry.store.staging import StagedUpload
from loramux.app.registry.store.store import Store

log = structlog.get_logger()


@asynccontextmanager
async def checkout(store: Store, entry: Entry) -> AsyncIterator[Path]:
    """A local folder with the files. Damage may be raised only on leaving, so trust nothing in it until then."""
    try:
        async with store.objects.checkout(f"files/{entry.folder}", entry.files) as folder:
            yield folder
    except Altered as altered:
        raise altered_file(store, entry, str(altered)) from None


async def copy_out(store: Store, entry: Entry, staged: StagedUpload) -> None:
    async with checkout(store, entry) as folder:
        for name, file in entry.files.items():
            try:
                await staged.copy_path(name, folder / name)
            except Problem as problem:
                if not isinstance(problem.__cause__, FileNotFoundError):  # or else it was swept just now
                    raise
            if staged.files.get(name) != file:
                raise altered_file(store, entry, name)


async def read_file(store: Store, entry: Entry, name: str) -> bytes:
    data = await store.objects.read(f"files/{entry.folder}/{name}")
    if data is None or await asyncio.to_thread(describe_bytes, data) != entry.files[name]:
        raise altered_file(store, entry, name)
    return data


async def mend(store: Store, entry: Entry, staged: StagedUpload) -> None:
    """Put the staged files, which are the entry's, in place of the stored ones if those are damaged."""
    try:
        async with checkout(store, entry):
            return
    except Damage as damage:
        await store.objects.publish(staged, f"files/{entry.folder}")
        log.warning("Mended an adapter's files", id=entry.id, version=entry.version, cause=damage.cause)
    if entry.version not in (head := await store.head(entry.id)).kept:  # the sweeper may have been there already
        await store.make_durable(head)
        await store.objects.remove_folder(f"files/{entry.folder}")


def altered_file(store: Store, entry: Entry, name: str) -> Damage:
    cause = f"files/{entry.folder}/{name} is missing or altered"
    return Damage(store.objects.location, entry.id, cause, folder=entry.folder)
