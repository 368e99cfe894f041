"""The store's objects in a folder. obstore never syncs one, so this makes the system calls itself."""

import asyncio
import os
import shutil
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from loramux.app.registry.store.hashes import BLOCK, Altered, describe_bytes, describe_file
from loramux.app.registry.store.records import MARKER, File
from loramux.app.registry.store.staging import StagedUpload, Staging, disk_errors

T = TypeVar("T")
LISTED = 1024
TICK, COARSE_TICK = 0.05, 2.0  # seconds within which two changes may leave one time on a folder


class _Listing(NamedTuple):
    """A folder's names in order, which hold for as long as its stamp does."""

    stamp: tuple[int, ...]
    since: float  # when that stamp was first seen
    names: list[str] | None  # None until the stamp is too old for another change to share it


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stat_folder(path: str) -> os.stat_result:
    """Opening a folder makes an NFS client ask its server again, where `stat` would trust what it remembers."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _exists(path: str) -> bool:
    parent = os.path.dirname(path)
    try:
        _stat_folder(parent)
    except FileNotFoundError:
        if not _exists(parent):
            return False
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


async def _to_its_end(task: asyncio.Task[None]) -> None:
    """Wait for a task even if cancelled, as its threads are using descriptors that will then be closed."""
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


class Folder:
    """Each method is described on `objects.Objects`."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._marker = str(root / MARKER)
        self._threads = ThreadPoolExecutor(32, "store")  # its own, so that slow syncs hold up no tokenizer
        self._listings: dict[str, _Listing] = {}
        with disk_errors(root):
            new = [folder for folder in (root, *root.parents) if not folder.exists()]
            for name in "ids", "files", "pending", "pinned":
                (root / name).mkdir(parents=True, exist_ok=True)
            for folder in root, *(folder.parent for folder in new):
                _sync(folder)
        self.staging = Staging(root / "staging")

    async def _run(self, work: Callable[[], T]) -> T:
        with disk_errors(self._root):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def read(self, key: str) -> bytes | None:
        def work() -> bytes | None:
            with suppress(FileNotFoundError):  # it was swept just now
                return (self._root / key).read_bytes()
            return None

        return await self._run(work) if await self.exists(key) else None

    async def exists(self, key: str) -> bool:
        # Every request asks this. The kernel's cache of names answers in microseconds, sooner than a thread starts.
        with disk_errors(self._root):
            if not (found := _exists(f"{self.location}/{key}")) and "/" in key:
                os.stat(self._marker)  # a volume that has gone is not an empty store
        return found

    async def create(self, key: str, data: bytes) -> bool:
        def work() -> bool:
            path, written = self._root / key, self.staging.new_path()
            try:
                written.write_bytes(data)
                _sync(written)
                if key.count("/") > 1:
                    path.parent.mkdir(exist_ok=True)
                    _sync(path.parent.parent)  # even if it was there: its maker may have died before this
                os.link(written, path)
            except FileExistsError:
                return False
            finally:
                written.unlink(missing_ok=True)
            _sync(path.parent)
            return True

        return await self._run(work)

    async def replace(self, key: str, data: bytes) -> None:
        def work() -> None:
            written = self.staging.new_path()
            written.write_bytes(data)
            _sync(written)
            written.replace(self._root / key)
            _sync((self._root / key).parent)

        await self._run(work)

    async def note(self, key: str) -> None:
        await self._run((self._root / key).touch)

    async def make_durable(self, key: str) -> None:
        await self._run(lambda: _sync((self._root / key).parent))

    async def names(self, prefix: str, after: str = "") -> list[str]:
        if "/" in prefix and not await self.exists(prefix):
            return []
        return await self._run(lambda: [name for name in os.listdir(self._root / prefix) if name > after])

    async def folders(self, prefix: str, start: str) -> list[str]:
        def work() -> list[str]:
            found, known = _stat_folder(f"{self.location}/{prefix}"), self._listings.get(prefix)
            stamp, now = (found.st_ino, found.st_nlink, found.st_mtime_ns, found.st_ctime_ns), time.monotonic()
            if known is None or known.stamp != stamp:
                known = _Listing(stamp, now, None)
            names = known.names or sorted(os.listdir(self._root / prefix))
            final = now - known.since > (TICK if found.st_mtime_ns % 10**9 else COARSE_TICK)
            self._listings[prefix] = known._replace(names=names if final else None)
            first = bisect_left(names, start)
            return names[first : first + LISTED]

        return await self._run(work)

    async def remove(self, key: str) -> None:
        await self._run(lambda: (self._root / key).unlink(missing_ok=True))

    async def remove_folder(self, prefix: str) -> None:
        def work() -> None:
            while (self._root / prefix).exists():
                with suppress(FileNotFoundError):  # another replica is removing it too
                    shutil.rmtree(self._root / prefix)

        await self._run(work)

    async def prepare(self, file: Path) -> None:
        await self._run(lambda: _sync(file))

    async def publish(self, staged: StagedUpload, prefix: str) -> None:
        def work() -> None:
            folder = self._root / prefix
            folders = sorted({(folder / name).parent for name in staged.files})
            for inner in folders:
                inner.mkdir(exist_ok=True)
            for name in staged.files:
                try:
                    os.link(staged.path / name, folder / name)
                except FileExistsError:
                    os.link(staged.path / name, spare := self.staging.new_path())
                    spare.replace(folder / name)
                _sync(folder / name)
            for inner in *reversed(folders), folder.parent:
                _sync(inner)

        await self._run(work)

    @asynccontextmanager
    async def checkout(self, prefix: str, files: dict[str, File]) -> AsyncIterator[Path]:
        """Large files are hashed while the caller reads them, so that both share one read from the disk."""
        folder = self._root / prefix
        opened: dict[str, tuple[int, os.stat_result]] = {}

        def open_all(stack: ExitStack) -> None:
            for name, file in files.items():  # before the caller does, so a mended file cannot vouch for a damaged one
                try:
                    descriptor = os.open(folder / name, os.O_RDONLY)
                except FileNotFoundError:
                    os.stat(self._marker)
                    raise Altered(name) from None
                stack.callback(os.close, descriptor)
                opened[name] = descriptor, os.fstat(descriptor)
                if opened[name][1].st_size != file.size:
                    raise Altered(name)
                if file.size <= BLOCK and describe_bytes(os.pread(descriptor, file.size, 0)) != file:
                    raise Altered(name)

        async def hash_large() -> None:
            for name, file in files.items():
                with disk_errors(self._root):
                    if file.size > BLOCK and await describe_file(opened[name][0], file.size) != file:
                        raise Altered(name)

        with ExitStack() as stack:
            await _to_its_end(asyncio.create_task(self._run(lambda: open_all(stack))))
            hashing = asyncio.create_task(hash_large())
            try:
                yield folder
            finally:
                await _to_its_end(hashing)  # damage takes the place of whatever error it has caused in the caller
            with disk_errors(self._root):
                for name, (descriptor, before) in opened.items():
                    if os.fstat(descriptor).st_mtime_ns != before.st_mtime_ns:  # it was written to between the reads
                        raise Altered(name)

    def close(self) -> None:
        self._threads.shutdown()
        self.staging.close()
