"""The store's objects in a bucket."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, PreconditionError
from platformdirs import user_cache_path

from loramux.app.common.buckets import BUCKET_ERRORS, connect, describe, download, parse_bucket_url
from loramux.app.common.errors import Problem
from loramux.app.registry.store.hashes import Altered
from loramux.app.registry.store.records import File
from loramux.app.registry.store.staging import StagedUpload, Staging

PART = 8 << 20
LISTED = 1000  # keys in one of S3's replies
ANSWER_TIMEOUT = 10.0  # every change starts with a read, so this is how soon a hanging bucket gives a 503


class Bucket:
    """Each method is described on `objects.Objects`."""

    def __init__(self, url: str) -> None:
        path = parse_bucket_url(url)
        self.location = str(path)
        self._prefix = "".join(f"{part}/" for part in path.parts)
        with self._errors():
            self._client = connect(path.bucket)
        self.staging = Staging(user_cache_path("loramux") / "staging")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BUCKET_ERRORS as error:
            raise Problem(
                "store_unreachable",
                f"Cannot use the store at {self.location}: {describe(error)}. "
                "Check the bucket, its endpoint and the credentials, and repeat.",
            ) from error

    async def read(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            async with asyncio.timeout(ANSWER_TIMEOUT):
                found = await self._client.get_async(self._prefix + key)
            return bytes(await found.bytes_async())
        return None

    async def exists(self, key: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            async with asyncio.timeout(ANSWER_TIMEOUT):
                await self._client.head_async(self._prefix + key)
            return True
        return False

    async def create(self, key: str, data: bytes) -> bool:
        with self._errors(), suppress(AlreadyExistsError, PreconditionError):
            await self._client.put_async(self._prefix + key, data, mode="create")
            return True
        return False

    async def replace(self, key: str, data: bytes) -> None:
        with self._errors():
            await self._client.put_async(self._prefix + key, data)

    async def note(self, key: str) -> None:
        await self.replace(key, b"")

    async def make_durable(self, key: str) -> None:
        """What a bucket shows is durable already."""

    async def names(self, prefix: str, after: str = "") -> list[str]:
        if after:
            return await self._keys(prefix, after)
        with self._errors():
            found = await self._client.list_with_delimiter_async(self._prefix + prefix)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    async def folders(self, prefix: str, start: str) -> list[str]:
        """A listing of folders cannot start midway, so this lists keys."""
        just_before = start and f"{start[:-1]}{chr(ord(start[-1]) - 1)}z"  # ours have no letter after v
        return sorted({key.partition("/")[0] for key in await self._keys(prefix, just_before)})

    async def _keys(self, prefix: str, after: str) -> list[str]:
        """The first of the keys below a prefix that sort after `after`, without the prefix."""
        folder = f"{self._prefix}{prefix}/"
        offset = folder + after if after else None
        with self._errors():
            async with asyncio.timeout(ANSWER_TIMEOUT):
                async for items in self._client.list(folder, offset=offset, chunk_size=LISTED):
                    return [item["path"].removeprefix(folder) for item in items]
        return []

    async def remove(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            await self._client.delete_async(self._prefix + key)

    async def remove_folder(self, prefix: str) -> None:
        with self._errors():
            items = await self._client.list(self._prefix + prefix).collect_async()
        for item in items:
            await self.remove(item["path"].removeprefix(self._prefix))

    async def prepare(self, file: Path) -> None:
        """Nothing can be sent before the folder has its name."""

    async def publish(self, staged: StagedUpload, prefix: str) -> None:
        with self._errors():
            for name in staged.files:
                key = f"{self._prefix}{prefix}/{name}"
                await self._client.put_async(key, staged.path / name, chunk_size=PART, max_concurrency=8)

    @asynccontextmanager
    async def checkout(self, prefix: str, files: dict[str, File]) -> AsyncIterator[Path]:
        async def chunks(name: str) -> AsyncIterator[bytes]:
            with self._errors(), suppress(FileNotFoundError):
                async for chunk in download(self._client, f"{self._prefix}{prefix}/{name}"):
                    yield chunk

        async with self.staging.stage() as staged:
            for name, file in files.items():
                await staged.write(name, chunks(name))
                if staged.files[name] != file:
                    raise Altered(name)
            yield staged.path

    def close(self) -> None:
        self.staging.close()
