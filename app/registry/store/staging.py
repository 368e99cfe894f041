"""Private copies of adapters on their way in. Bytes are hashed as they are written, in parallel, off the event loop."""

import asyncio
import errno
import fcntl
import hashlib
import mmap
import os
import secrets
import shutil
import sys
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from loramux.app.common.errors import Problem
from loramux.app.registry.store.hashes import BLOCK, Block, describe_blocks, read_block, read_into
from loramux.app.registry.store.records import File
from loramux.kernels.host import loading_threads

COPIERS = loading_threads()
RESERVE, RESERVED_FILES = 256 << 20, 256  # left free on a disk, so that deletes can still be written
F_GET_SEALS = 1034  # Linux's, which conda's Python does not name
WriteBlock = Callable[[int, int], Block]  # to an open file, at an offset
_COPIERS = ThreadPoolExecutor(COPIERS, "copier")
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL


@contextmanager
def disk_errors(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            detail = f"No room is left in {place} ({error.strerror}). Free some, and repeat."
            raise Problem("store_full", detail) from error
        raise Problem("store_unreachable", f"Cannot use {place}: {error}. Repair it, and repeat.") from error


class StagedUpload:
    """An adapter's files with their hashes, in a folder that only this process writes to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, File] = {}
        self.charge: Callable[[int], Awaitable[None]] | None = None  # may refuse more bytes

    async def make_room(self, size: int) -> None:
        """Call before writing so many bytes."""
        if self.charge:
            await self.charge(size)

    async def copy(self, name: str, source: int, size: int) -> None:
        """Add the first `size` bytes of an open file."""

        async def blocks() -> AsyncIterator[WriteBlock]:
            for start in range(0, size, BLOCK):
                await self.make_room(length := min(BLOCK, size - start))
                yield partial(_copy_block, source, length)

        await self._add(name, blocks(), size)

    async def copy_path(self, name: str, source: Path) -> None:
        with disk_errors(source.parent), await asyncio.to_thread(source.open, "rb") as file:
            await self.copy(name, file.fileno(), os.fstat(file.fileno()).st_size)

    async def write(self, name: str, chunks: AsyncIterable[bytes | bytearray]) -> None:
        async def blocks() -> AsyncIterator[WriteBlock]:
            pieces: list[memoryview] = []
            room = BLOCK
            async for chunk in chunks:
                rest = memoryview(chunk)
                while len(rest) >= room:
                    await self.make_room(BLOCK)
                    yield partial(_join_block, [*pieces, rest[:room]])
                    rest, pieces, room = rest[room:], [], BLOCK
                if rest:
                    pieces.append(rest)
                    room -= len(rest)
                if len(pieces) > 4096:  # a sender of single bytes must not cost an object for each
                    pieces = [memoryview(b"".join(pieces))]
            if pieces:
                await self.make_room(BLOCK - room)
                yield partial(_join_block, pieces)

        await self._add(name, blocks())

    async def keep(self, names: dict[str, str]) -> None:
        """Keep only these files, each under its new name."""

        def move(files: list[str]) -> None:
            for name in files:
                if name not in names:
                    (self.path / name).unlink()
                elif names[name] != name:
                    (self.path / name).rename(self._place(names[name]))

        if names != {name: name for name in self.files}:
            with disk_errors(self.path.parent.parent):
                await asyncio.to_thread(move, list(self.files))
        self.files = {new: self.files[old] for old, new in names.items()}

    def _place(self, name: str) -> Path:
        """Where a new file goes. A side file may lie in a subfolder."""
        if "/" in name:
            (self.path / name).parent.mkdir(exist_ok=True)
        return self.path / name

    async def _add(self, name: str, blocks: AsyncIterator[WriteBlock], size: int = 0) -> None:
        """`size` is the file's, if that is known."""
        run = partial(asyncio.get_running_loop().run_in_executor, _COPIERS)
        writing: deque[asyncio.Future[Block]] = deque()
        written: list[Block] = []
        with disk_errors(self.path.parent.parent):
            target = await asyncio.to_thread(lambda: os.open(self._place(name), _NEW_FILE, 0o666))
            try:
                if size > BLOCK:
                    await run(os.ftruncate, target, size)
                async for write in blocks:
                    writing.append(run(write, target, (len(written) + len(writing)) * BLOCK))
                    if len(writing) > COPIERS:
                        written.append(await asyncio.shield(writing[0]))
                        writing.popleft()
            finally:
                last = await asyncio.gather(*writing, return_exceptions=True)  # they still use the descriptor
                await asyncio.to_thread(os.close, target)
            for result in last:
                if isinstance(result, BaseException):
                    raise result
                written.append(result)
        self.files[name] = describe_blocks(written)


def _join_block(pieces: list[memoryview], target: int, start: int) -> Block:
    return _write_block(memoryview(b"".join(pieces)), target, start)


def _copy_block(source: int, size: int, target: int, start: int) -> Block:
    """Writes to one file take turns, which is what a store in memory would wait for. Copies into a mapping do not."""
    if start + size <= BLOCK or not _is_in_memory(target):
        return _write_block(read_block(source, size, start), target, start)
    with mmap.mmap(target, size, offset=start) as mapped, memoryview(mapped) as block:
        try:
            done = read_into(block, source, start)
        except OSError as error:
            if error.errno == errno.EFAULT:  # a page of the mapping could not be had
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        return done, hashlib.sha256(block[:done]).digest()


def _write_block(block: memoryview, target: int, start: int) -> Block:
    done = 0
    while done < len(block):
        done += os.pwrite(target, block[done:], start + done)
    return done, hashlib.sha256(block).digest()


def _is_in_memory(file: int) -> bool:
    """Only a file of tmpfs has seals to ask for."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(file, F_GET_SEALS)
            return True
    return False


class Staging:
    """This process's corner of a staging folder. A lock shows that its owner lives; the kernel lifts it on death."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._mine = root / secrets.token_hex(8)
        with disk_errors(root):
            root.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._mine.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._mine.mkdir()

    def new_path(self) -> Path:
        return self._mine / secrets.token_hex(8)

    def free_bytes(self) -> int:
        """What may still be written to this disk. A twentieth of it, up to RESERVE, is not counted."""
        with disk_errors(self._root):
            disk = os.statvfs(self._root)
        if disk.f_files and disk.f_favail < min(RESERVED_FILES, disk.f_files // 20):
            return 0
        return max(0, disk.f_bavail * disk.f_frsize - min(RESERVE, disk.f_blocks * disk.f_frsize // 20))

    def check_room(self, size: int) -> None:
        if self.free_bytes() < size:
            detail = f"The disk of {self._root.parent} is nearly full. Delete adapters or free some room, and repeat."
            raise Problem("store_full", detail)

    @asynccontextmanager
    async def stage(self) -> AsyncIterator[StagedUpload]:
        path = self.new_path()
        with disk_errors(self._root):
            await asyncio.to_thread(path.mkdir)
        try:
            yield StagedUpload(path)
        finally:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    def sweep(self, grace: float) -> None:
        """Remove what dead processes left. The grace covers one that has made its lock but not yet taken it."""
        for lock in self._root.glob("*.lock"):
            with suppress(BlockingIOError, FileNotFoundError, PermissionError):
                if lock.stem != self._mine.name and lock.stat().st_mtime < time.time() - grace:
                    with lock.open("r+b") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                        lock.unlink()

    def close(self) -> None:
        shutil.rmtree(self._mine, ignore_errors=True)
        with suppress(OSError):
            self._mine.with_suffix(".lock").unlink()
        os.close(self._lock)
