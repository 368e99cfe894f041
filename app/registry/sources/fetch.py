"""Copies an adapter's files from where a user names into a staged upload, within the roots and the limits."""

import asyncio
import os
import stat
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from loramux.app.common.buckets import BUCKET_ERRORS, BucketPath, connect, describe, download, parse_bucket_url
from loramux.app.common.errors import Problem
from loramux.app.common.files import resolve_folder
from loramux.app.registry.sources.hub import fetch_from_hub
from loramux.app.registry.sources.limits import NoAdapter, choose_files, not_found, within_limits
from loramux.app.registry.store.staging import StagedUpload
from loramux.lora.peft.files import SIDE_FOLDER, list_folder

MAX_SOURCE = 4096


class Sources:
    """The places that adapters may be fetched from."""

    def __init__(self, roots: Sequence[str] | None, max_bytes: int, confined: bool = False) -> None:
        """Roots of None allow any source: for those that the operator names on the command line.

        `confined` is for a key's own roots, which bind the hub too: the server's token may read others' repositories.
        """
        self._max_bytes, self._confined = max_bytes, confined
        self._on_hub = tuple(
            root.removesuffix("/") + end for root in roots or () if root[:5] == "hf://" for end in "/@"
        )
        self._roots = roots
        folders = ["/"] if roots is None else [root for root in roots if "://" not in root]
        self._folders = [resolve_folder(folder) for folder in folders]
        self._buckets = [parse_bucket_url(root) for root in roots or () if "://" in root and root[:5] != "hf://"]

    async def fetch(self, source: str, staged: StagedUpload) -> None:
        if not source or len(source) > MAX_SOURCE or "\0" in source:
            detail = f"A source is a folder, hf://org/repo or a bucket's URL, of 1 to {MAX_SOURCE} characters."
            raise Problem("invalid_source", detail)
        if source.startswith("hf://"):
            if self._confined and not f"{source}/".startswith(self._on_hub):
                raise self._outside(source)
            await fetch_from_hub(source, staged, self._max_bytes)
        elif "://" in source:
            await self._from_bucket(parse_bucket_url(source), staged)
        else:
            await self._from_folder(source, staged)

    def _outside(self, source: str) -> Problem:
        reader, remedy = "server", "start the server with an --adapter-root that holds it"
        if self._confined:
            reader, remedy = "key", "ask the operator to add the place to the key's `roots`"
        detail = f"{source!r} is outside the places that this {reader} may read, once links are resolved."
        return Problem("source_outside_roots", f"{detail} Upload the adapter's files, or {remedy}.")

    async def _from_bucket(self, path: BucketPath, staged: StagedUpload) -> None:
        inside = (root.bucket == path.bucket and path.parts[: len(root.parts)] == root.parts for root in self._buckets)
        if self._roots is not None and not any(inside):
            raise self._outside(str(path))

        def failed(error: BaseException) -> Problem:
            detail = f"Cannot read {str(path)!r}: {describe(error)}. Check the bucket and the server's credentials."
            return Problem("source_unreachable", detail)

        async def chunks(name: str) -> AsyncIterator[bytes]:
            left = sizes[name]
            try:
                async for chunk in download(client, "/".join((*path.parts, name))):
                    if (left := left - len(chunk)) < 0:
                        break
                    yield chunk
            except BUCKET_ERRORS as error:
                raise failed(error) from error
            if left:
                raise _changed(f"{path}/{name}")

        try:
            client = await asyncio.to_thread(connect, path.bucket)
            found = await client.list_with_delimiter_async(path.key)
            folders = [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]]
            items = list(found["objects"])
            for folder in filter(SIDE_FOLDER.fullmatch, folders):
                items += (await client.list_with_delimiter_async("/".join((*path.parts, folder))))["objects"]
        except BUCKET_ERRORS as error:
            raise failed(error) from error
        sizes = {item["path"].split("/", len(path.parts))[-1]: item["size"] for item in items}
        if not sizes and not folders:
            raise not_found(str(path))
        names = [name for name in choose_files([*sizes, *folders]) if name in sizes]
        for name in within_limits({name: sizes[name] for name in names}, self._max_bytes):
            await staged.write(name, chunks(name))

    async def _from_folder(self, source: str, staged: StagedUpload) -> None:
        with ExitStack() as opened:
            files = await asyncio.to_thread(self._open_folder, source, opened)
            sizes = {name: before.st_size for name, (_, before) in files.items()}
            files = {name: files[name] for name in within_limits(sizes, self._max_bytes)}
            for name, (descriptor, before) in files.items():
                await staged.copy(name, descriptor, before.st_size)
            for name, after in await asyncio.to_thread(lambda: [(n, os.fstat(d)) for n, (d, _) in files.items()]):
                before = files[name][1]
                if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    raise _changed(f"{source}/{name}")

    def _open_folder(self, source: str, opened: ExitStack) -> dict[str, tuple[int, os.stat_result]]:
        """A relative source is sought in the working directory, and then in each root."""
        files = {}
        try:
            places = [
                Path(os.path.realpath(base / os.path.expanduser(source))) for base in (Path.cwd(), *self._folders)
            ]
            places = [place for place in places if self._root_of(place)]
            if not places:  # before any look at it, so that the answer tells nothing of what is there
                raise self._outside(source)
            folder = next((place for place in places if place.exists()), None)
            if folder is None:
                raise not_found(source)
            if not folder.is_dir():
                raise NoAdapter("adapter_refused", f"{source!r} is a file. Name the folder that PEFT saved.")
            for name in filter(SIDE_FOLDER.fullmatch, os.listdir(folder)):  # before a link to elsewhere is listed
                if not self._root_of(Path(os.path.realpath(folder / name))):
                    raise self._outside(f"{source}/{name}")
            for name in choose_files(list_folder(folder)):
                descriptor = self._open_file(Path(os.path.realpath(folder / name)), f"{source}/{name}")
                opened.callback(os.close, descriptor)
                files[name] = descriptor, os.fstat(descriptor)
                if not stat.S_ISREG(files[name][1].st_mode):
                    raise Problem("adapter_refused", f"{name} in {source!r} is not a plain file. Replace it.")
        except (OSError, UnicodeError) as error:
            detail = f"Cannot read {source!r}: {error}. Check the path, its links and the server's permissions."
            raise Problem("source_unreadable", detail) from error
        return files

    def _root_of(self, path: Path) -> Path | None:
        return next((root for root in self._folders if path.is_relative_to(root)), None)

    def _open_file(self, resolved: Path, shown: str) -> int:
        """Walks down from the root and follows no link, so that one made since the check cannot lead out."""
        root = self._root_of(resolved)
        if root is None:
            raise self._outside(shown)
        return _walk(root, resolved.relative_to(root).parts)


def _walk(root: Path, parts: Iterable[str]) -> int:
    descriptor = os.open(root, os.O_RDONLY)
    for part in parts:
        parent = descriptor
        try:
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)  # a FIFO would block
        finally:
            os.close(parent)
    return descriptor


def _changed(file: str) -> Problem:
    return Problem("source_changed", f"{file!r} changed while it was copied. Repeat once it is saved.")
