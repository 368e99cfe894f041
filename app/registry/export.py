"""A kept version's files as a tar archive, which is made while it is sent."""

import asyncio
import hashlib
import tarfile
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from io import BytesIO
from typing import BinaryIO

import structlog

from loramux.app.common.errors import invalid
from loramux.app.registry.scope import Scope
from loramux.app.registry.store.hashes import BLOCK, Block, describe_blocks, describe_bytes
from loramux.app.registry.store.ids import parse_reference
from loramux.app.registry.store.records import Entry, File
from loramux.app.registry.store.staging import disk_errors
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.version_files import altered_file, checkout
from loramux.app.registry.versions import kept_version, served_version, spell_versions, tag_weights

log = structlog.get_logger()

PARALLEL_EXPORTS = 4  # for each key. From a bucket, each holds a copy of its files on the local disk
END = bytes(2 * tarfile.BLOCKSIZE)


class Archive:
    """One version's open files. They can be read to the end even if the version is retired meanwhile."""

    def __init__(self, store: Store, entry: Entry, members: dict[str, tuple[File, BinaryIO]]) -> None:
        assert entry.content
        self.entry, self._store, self._members = entry, store, members
        created = int(entry.content.created.timestamp())
        self._headers = {name: _header(name, file.size, created) for name, (file, _) in members.items()}
        sizes = (len(self._headers[name]) + file.size + len(_padding(file)) for name, (file, _) in members.items())
        self.size = sum(sizes) + len(END)

    async def chunks(self) -> AsyncIterator[bytes]:
        """A file's last block waits for its hash, so one that was altered after it was opened never arrives whole."""
        for name, (file, source) in self._members.items():
            data, blocks = self._headers[name], []
            for start in range(0, file.size, BLOCK):
                yield data
                data, block = await asyncio.to_thread(_read_block, source, min(BLOCK, file.size - start))
                blocks.append(block)
            if describe_blocks(blocks) != file:
                damage = altered_file(self._store, self.entry, name)
                log.warning("Cut an export short", cause=damage.detail)
                raise damage
            yield data + _padding(file)
        yield END


class Exports:
    """Opens archives, a few at a time for each key."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._slots: defaultdict[Scope, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(PARALLEL_EXPORTS))

    @asynccontextmanager
    async def open(self, reference: str, scope: Scope, base_template: dict[str, bytes]) -> AsyncIterator[Archive]:
        """Damage is raised before any byte is sent. The files of `base_template` go to a version that came with it."""
        async with self._slots[scope]:
            entry = await self._find(reference)
            members: dict[str, tuple[File, BinaryIO]] = {}
            with ExitStack() as opened:
                async with checkout(self._store, entry) as folder:
                    for name, file in sorted(entry.files.items()):
                        with disk_errors(folder):
                            source = await asyncio.to_thread((folder / name).open, "rb")
                        members[name] = file, opened.enter_context(source)
                if entry.content and entry.content.has_template:
                    members |= {name: (describe_bytes(data), BytesIO(data)) for name, data in base_template.items()}
                yield Archive(self._store, entry, members)

    async def _find(self, reference: str) -> Entry:
        id, version = parse_reference(reference)
        head = await self._store.head(id)
        if version is None:
            return await served_version(self._store, head, None)
        if isinstance(version, str):
            if len(weights := tag_weights(head, version)) > 1:
                raise invalid(f"{reference} is split among {spell_versions(list(weights))}. Name one of those.")
            [version] = weights
        return await kept_version(self._store, head, version)


def _header(name: str, size: int, created: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mtime = size, created
    return info.tobuf()


def _padding(file: File) -> bytes:
    return bytes(-file.size % tarfile.BLOCKSIZE)


def _read_block(source: BinaryIO, size: int) -> tuple[bytes, Block]:
    data = source.read(size)
    return data, (len(data), hashlib.sha256(data).digest())
