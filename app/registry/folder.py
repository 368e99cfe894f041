"""The store's objects in a folder. obstore never syncs one, so this makes the system calls itself."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from loramux.app.registry.records import MARKER, File
from loramux.app.registry.staging import Draft, Staging, disk_errors

T = TypeVar("T")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """Each method is described on `objects.Objects`."""

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._marker = str(root / MARKER)
        self._threads = ThreadPoolExecutor(32, "store")  # its own, so that slow syncs hold up no tokenizer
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
        # Every request asks for an entry that is absent. The kernel's cache of names answers that in
        # microseconds, far sooner than a thread could start.
        with disk_errors(self._root):
            try:
                os.stat(f"{self.location}/{key}")
            except FileNotFoundError:
                if key != MARKER:
                    os.stat(self._marker)  # a volume that has gone is not an empty store
                return None
        return await self._run((self._root / key).read_bytes)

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

    async def note(self, key: str) -> None:
        await self._run((self._root / key).touch)

    async def settle(self, key: str) -> None:
        await self._run(lambda: _sync((self._root / key).parent))

    async def names(self, prefix: str) -> list[str]:
        return await self._run(lambda: os.listdir(self._root / prefix))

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

    async def publish(self, draft: Draft, prefix: str) -> None:
        def work() -> None:
            folder = self._root / prefix
            folders = sorted({(folder / name).parent for name in draft.files})
            for inner in folders:
                inner.mkdir()
            for name in draft.files:
                os.link(draft.path / name, folder / name)
                _sync(folder / name)
            for inner in *reversed(folders), folder.parent:
                _sync(inner)

        await self._run(work)

    @asynccontextmanager
    async def checkout(self, prefix: str, files: dict[str, File]) -> AsyncIterator[Path | None]:
        folder = self._root / prefix

        def whole() -> bool:
            try:
                return all((folder / name).stat().st_size == file.size for name, file in files.items())
            except FileNotFoundError:
                os.stat(self._marker)
                return False

        yield folder if await self._run(whole) else None

    def close(self) -> None:
        self._threads.shutdown()
        self.staging.close()
