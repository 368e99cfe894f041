"""`loramux adapters tag`, `label` and `export`."""

import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import httpx
import typer

from loramux.app.cli.client import DEFAULT_URL, AdminKey, Id, IfMatch, ServerClient, Url, adapter_path, check, connect
from loramux.app.cli.terminal import AsJson, plain, print_json, progress
from loramux.app.common.errors import Problem

_SHARE = re.compile(r"([0-9]{1,18})(?:=([0-9]{1,18}|[0-9]*\.[0-9]+)%?)?")


def spell_target(target: int | dict[str, float]) -> str:
    """Such as "3", or "3 (90%), 4 (10%)"."""
    if isinstance(target, int):
        return str(target)
    return ", ".join(f"{version} ({100 * weight / sum(target.values()):.4g}%)" for version, weight in target.items())


def spell_labels(labels: dict[str, str]) -> list[str]:
    return [plain(f"{name}={value}") for name, value in labels.items()]


def _parse_target(shares: list[str]) -> int | dict[int, float]:
    weights: dict[int, float] = {}
    for share in shares:
        if not (match := _SHARE.fullmatch(share)):
            raise typer.BadParameter(f"{share!r} is not VERSION or VERSION=WEIGHT, such as 4 or 4=10.")
        version, weight = int(match[1]), match[2]
        if weight is None:
            if len(shares) > 1:
                raise typer.BadParameter("Give each version of a split its weight, as in 3=90 4=10.")
            return version
        if version in weights:
            raise typer.BadParameter(f"Version {version} is named twice.")
        weights[version] = float(weight) if "." in weight else int(weight)
    return weights


def tag(
    id: Id,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tag, such as prod.")],
    versions: Annotated[
        list[str] | None, typer.Argument(metavar="VERSION[=WEIGHT]...", help="One version, or a split: 3=90 4=10.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the tag.")] = False,
    if_match: IfMatch = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Point ID@NAME at a version, or split its requests among several."""
    if bool(versions) == remove:
        raise typer.BadParameter("Give either versions or --remove.")
    target = _parse_target(versions) if versions else None
    with connect(url, admin_key) as client:
        record = client.call("PUT", adapter_path(id), if_match, json={"tags": {_text(name): target}})
    if as_json:
        print_json(record)
    else:
        typer.echo(f"Removed {id}@{name}" if remove else f"{id}@{name}: version {spell_target(record['tags'][name])}")


def label(
    id: Id,
    labels: Annotated[list[str] | None, typer.Argument(metavar="NAME=VALUE...", help="Labels to set.")] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A label to remove. Repeatable.")] = None,
    if_match: IfMatch = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Set or remove an adapter's labels. Those that are not named stay."""
    edits: dict[str, Any] = dict.fromkeys(map(_text, remove or ()))
    for name, equals, value in (_text(each).partition("=") for each in labels or ()):
        if not equals:
            raise typer.BadParameter(f"{name!r} has no value. Write NAME=VALUE.")
        edits[name] = value
    if not edits:
        raise typer.BadParameter("Give NAME=VALUE, or --remove NAME.")
    with connect(url, admin_key) as client:
        record = client.call("PUT", adapter_path(id), if_match, json={"labels": edits})
    if as_json:
        print_json(record)
    else:
        typer.echo("\n".join(spell_labels(record["labels"])) or f"{id} has no labels.")


def _text(argument: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise typer.BadParameter(f"{argument!a} is not UTF-8.") from None
    return argument


class _Download(io.RawIOBase):
    """A reply's body as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def export(
    reference: Annotated[str, typer.Argument(metavar="ID", help="ID, ID@VERSION or ID@TAG.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Save a version's files, as they were registered."""
    with connect(url, admin_key) as client:
        version, names = download_version(client, reference, folder)
    id = reference.partition("@")[0]
    if as_json:
        print_json({"id": id, "version": version, "folder": str(folder), "files": names})
    else:
        typer.echo(plain(f"Saved {id}@{version} in {folder}: {', '.join(names)}"))


def download_version(client: ServerClient, reference: str, folder: Path) -> tuple[int, list[str]]:
    """Save a version's files in a new or empty folder. Returns its number, and their names."""
    with client.http.stream("GET", adapter_path(reference), params={"format": "tar"}) as response:
        if check(response).headers.get("content-type") != "application/x-tar":
            raise Problem("unknown", f"{response.url} sent no archive. Set --url, or upgrade that server.")
        try:
            return int(response.headers["etag"].strip('W/"')), _unpack(response, folder)
        except (httpx.TransportError, tarfile.TarError) as error:
            detail = f"The export was cut short: {error}. Repeat it, and see the server's log if it fails again."
            raise Problem("unknown", detail) from error
        except OSError as error:
            raise Problem("unknown", f"Cannot write {folder}: {error}.") from error


def _unpack(response: httpx.Response, folder: Path) -> list[str]:
    """The files appear only once all have arrived. Returns their names."""
    if not (is_new := not folder.exists()) and any(folder.iterdir()):
        raise Problem(
            "unknown", f"{folder} is not empty, and its files could be taken for the adapter's. Name another."
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=folder, prefix=".export-") as partial, progress() as bar:
            size = int(response.headers.get("content-length", 0)) or None
            task = bar.add_task(folder.name, total=size)

            def chunks() -> Iterator[bytes]:
                for chunk in response.iter_bytes():
                    bar.advance(task, len(chunk))
                    yield chunk

            body = _Download(chunks())
            with tarfile.open(fileobj=body, mode="r|") as archive:
                archive.extractall(partial, filter="data")
                names = archive.getnames()
            body.readall()  # tarfile takes an archive that is cut between two files for a whole one
            for path in Path(partial).iterdir():
                path.rename(folder / path.name)
        return names
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
