"""What the store needs of a folder or a bucket. Every failure is a Problem: `store_unreachable` or `store_full`."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from loramux.app.common.files import resolve_folder
from loramux.app.registry.store.bucket import Bucket
from loramux.app.registry.store.folder import Folder
from loramux.app.registry.store.records import File
from loramux.app.registry.store.staging import StagedUpload, Staging


class Objects(Protocol):
    """Object storage: bytes by key, in a folder or a bucket."""

    location: str
    staging: Staging  # a folder's is on the store's own disk

    async def read(self, key: str) -> bytes | None: ...

    async def exists(self, key: str) -> bool: ...

    async def create(self, key: str, data: bytes) -> bool:
        """Write whole and durably, unless the key exists."""

    async def replace(self, key: str, data: bytes) -> None:
        """Write whole and durably, over whatever is there."""

    async def note(self, key: str) -> None:
        """Write an empty object that a power cut may lose."""

    async def make_durable(self, key: str) -> None:
        """For a note, or an object whose writer may have died within `create`."""

    async def names(self, prefix: str, after: str = "") -> list[str]:
        """The objects and folders directly in a folder, unsorted. With `after`, only objects that sort after it."""

    async def folders(self, prefix: str, start: str) -> list[str]:
        """The next few folders in a folder from `start` on, in order. None at all means that there are no more."""

    async def remove(self, key: str) -> None: ...

    async def remove_folder(self, prefix: str) -> None: ...

    async def prepare(self, file: Path) -> None:
        """Do early what part of `publish` can be done for one of a staged upload's files."""

    async def publish(self, staged: StagedUpload, prefix: str) -> None:
        """Durably put the staged files in a folder, each whole and over any that is there. They stay staged too."""

    def checkout(self, prefix: str, files: dict[str, File]) -> AbstractAsyncContextManager[Path]:
        """A local folder with these files.

        Raises Altered if one is missing or differs from its hash. That may be only on leaving, so trust nothing that
        was read from them until then.
        """

    def close(self) -> None: ...


def open_objects(location: str) -> Objects:
    return Bucket(location) if "://" in location else Folder(resolve_folder(location))
