"""What the store needs of a folder or a bucket. Every failure is a Problem with status 503."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from loramux.app.registry.bucket import Bucket
from loramux.app.registry.folder import Folder
from loramux.app.registry.records import File
from loramux.app.registry.sources import resolve_folder
from loramux.app.registry.staging import Draft, Staging


class Objects(Protocol):
    location: str
    staging: Staging

    async def read(self, key: str) -> bytes | None: ...

    async def create(self, key: str, data: bytes) -> bool:
        """Write whole and durably, unless the key exists."""

    async def note(self, key: str) -> None:
        """Write an empty object that a power cut may lose."""

    async def settle(self, key: str) -> None:
        """Make durable an object whose writer may have died within `create`."""

    async def names(self, prefix: str) -> list[str]:
        """The objects and folders directly in a folder, unsorted."""

    async def remove(self, key: str) -> None: ...

    async def remove_folder(self, prefix: str) -> None: ...

    async def prepare(self, file: Path) -> None:
        """Do early what part of `publish` can be done for one of a draft's files."""

    async def publish(self, draft: Draft, prefix: str) -> None:
        """Durably make a new folder of the draft's files. The draft stays as it is."""

    def checkout(self, prefix: str, files: dict[str, File]) -> AbstractAsyncContextManager[Path | None]:
        """A local folder with these files, or None if they are missing or damaged."""

    def close(self) -> None: ...


def open_objects(location: str) -> Objects:
    return Bucket(location) if "://" in location else Folder(resolve_folder(location))
