"""`loramux adapters import`: register every adapter in a tree or under a bucket prefix."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import typer

from loramux.app.cli.client import DEFAULT_URL, AdminKey, ServerClient, Url, adapter_path, connect
from loramux.app.cli.terminal import AsJson, plain, print_json, print_table, progress
from loramux.app.common.buckets import BUCKET_ERRORS, describe, parse_bucket_url
from loramux.app.common.buckets import connect as connect_bucket
from loramux.app.common.errors import Problem
from loramux.app.registry.sources.limits import choose_files
from loramux.app.registry.store.ids import check_id

# A folder with one of these was meant as an adapter, so its absence from the server needs a reason.
SIGNS = re.compile(r"adapter_config\.json|adapter_model.*|adapters\.safetensors")

# After one of these, every other adapter would fail alike.
FAIL_ALL = {"unauthorized", "forbidden", "foreign_host", "outside_prefixes", "store_unreachable", "store_full"}


@dataclass
class ImportResult:
    id: str
    source: str
    status: Literal["to_import", "imported", "unchanged", "skipped", "refused"] = "to_import"
    version: int | None = None
    reason: str | None = None


def _walk_tree(root: str) -> dict[PurePosixPath, list[str]]:
    """The file names of each folder. Links are followed, except into a folder that they lie in."""

    def fail(error: OSError) -> None:
        raise Problem("source_unreadable", f"Cannot list {error.filename}: {error.strerror}.")

    found = {}
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        relative = PurePosixPath(os.path.relpath(folder, root))
        above = [Path(root, parent).resolve() for parent in (relative, *relative.parents)]
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not any(p.is_relative_to(Path(folder, name).resolve()) for p in above)
        ]
        found[relative] = names
    return found


def _walk_bucket(url: str) -> dict[PurePosixPath, list[str]]:
    root = parse_bucket_url(url)
    found: dict[PurePosixPath, list[str]] = {}
    try:
        for batch in connect_bucket(root.bucket).list(root.key, chunk_size=1000):
            for item in batch:
                *folder, name = item["path"].split("/")[len(root.parts) :] or [""]
                if not any(part.startswith(".") for part in folder):
                    found.setdefault(PurePosixPath(*folder), []).append(name)
    except BUCKET_ERRORS as error:
        raise Problem("source_unreachable", f"Cannot list {url}: {describe(error)}.") from error
    return found


def find_adapters(root: str, prefix: str) -> list[ImportResult]:
    """An adapter's id is its path below the root. A trainer's checkpoints are left out if it has a final adapter."""
    root = root.rstrip("/") if "://" in root else os.path.abspath(root)
    folders = _walk_bucket(root) if "://" in root else _walk_tree(root)
    adapters = {folder for folder, names in folders.items() if any(map(SIGNS.fullmatch, names))}
    results = []
    for folder in sorted(adapters):
        if re.fullmatch(r"checkpoint-\d+", folder.name) and folder.parent in adapters:
            continue
        name = str(folder) if folder.parts else root.rpartition("/")[2]
        result = ImportResult(prefix + name, "/".join((root, *folder.parts)))
        try:
            check_id(result.id)
            choose_files(folders[folder])
            if not folder.parts and PurePosixPath(name) in adapters:
                raise Problem("invalid_adapter_id", "A subfolder has the same id. Add this one by another.")
        except Problem as problem:
            result.status, result.reason = "refused", problem.detail
        results.append(result)
    if not results:
        raise Problem("source_not_found", f"No folder under {root} has an adapter_config.json.")
    return results


def _send(client: ServerClient, result: ImportResult, upload: bool) -> None:
    try:
        if upload and "://" not in result.source:
            record = client.upload(result.id, Path(result.source))
        else:
            record = client.call("PUT", adapter_path(result.id), json={"source": result.source})
    except Problem as problem:
        if problem.code in FAIL_ALL:
            raise Problem(problem.code, f"{problem} The same command resumes the import.") from None
        result.status, result.reason = "refused", problem.detail
    else:
        result.status = "unchanged" if record["version"] == result.version else "imported"
        result.version = record["version"]


def _report(results: list[ImportResult], dry_run: bool) -> None:
    if dry_run:
        for result in results:
            if result.status == "to_import":
                typer.echo(f"{result.id} <- {plain(result.source)}")
    if refused := [(result.id, result.reason) for result in results if result.status == "refused"]:
        print_table(("REFUSED", "WHY"), refused)
    counts = Counter(result.status.replace("_", " ") for result in results)
    hint = " (skipped ones are registered already; --update compares their content)" if counts["skipped"] else ""
    typer.echo(", ".join(f"{count} {status}" for status, count in sorted(counts.items())) + hint)


def import_adapters(
    root: Annotated[str, typer.Argument(help="A folder, or a prefix in a bucket.")],
    prefix: Annotated[str, typer.Option(help="Put before each id, as in acme/.")] = "",
    update: Annotated[bool, typer.Option("--update", help="Also send ids that are registered already.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be sent, and send nothing.")] = False,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, max=64, help="Adapters sent at once.")] = 4,
    upload: Annotated[bool, typer.Option(help="Send folders' files. With --no-upload the server reads them.")] = True,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Register every adapter under ROOT, by its path there. Run it again to resume. Exits 1 if any is refused."""
    with connect(url, admin_key) as client:
        results = find_adapters(root, prefix)
        registered = {record["id"]: record["version"] for record in client.adapters(prefix)}
        for result in results:
            result.version = registered.get(result.id)
            if result.version and not update and result.status == "to_import":
                result.status = "skipped"
        waiting = [result for result in results if result.status == "to_import" and not dry_run]
        with ThreadPoolExecutor(jobs) as senders, progress() as bar:
            sent = senders.map(lambda result: _send(client, result, upload), waiting)
            try:
                for _ in bar.track(sent, total=len(waiting), description="Importing"):
                    pass
            finally:
                senders.shutdown(cancel_futures=True)
    if as_json:
        print_json(results)
    else:
        _report(results, dry_run)
    if any(result.status == "refused" for result in results):
        raise typer.Exit(1)
