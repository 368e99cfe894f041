"""`loramux adapters`: manage a running server's adapters."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from loramux.app.cli.client import DEFAULT_URL, AdminKey, Id, IfMatch, Url, adapter_path, connect
from loramux.app.cli.importer import import_adapters
from loramux.app.cli.releases import export, label, spell_labels, spell_target, tag
from loramux.app.cli.terminal import AsJson, plain, print_json, print_table, progress
from loramux.app.common.errors import Problem
from loramux.app.registry.store.ids import check_id

adapters_app = typer.Typer(help="Manage a running server's adapters.", no_args_is_help=True)
adapters_app.command("import")(import_adapters)
for command in tag, label, export:
    adapters_app.command()(command)


def _when(created: str) -> str:
    return datetime.fromisoformat(created).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _announce(record: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(record)
        return
    pinned = ", pinned" if record["pinned"] else ""
    typer.echo(f"{record['id']}@{record['version']}: rank {record['rank']}, {decimal(record['bytes'])}{pinned}")
    for warning in record["warnings"]:
        typer.echo(f"Warning: {plain(warning)}", err=True)


@adapters_app.command()
def add(
    id: Id,
    source: Annotated[str, typer.Argument(help="A folder, hf://org/repo[@rev][/subfolder], or a bucket's URL.")],
    pin: Annotated[bool | None, typer.Option("--pin/--unpin", help="Keep it on the device.")] = None,
    upload: Annotated[bool, typer.Option(help="Send a folder's files. With --no-upload the server reads it.")] = True,
    if_match: IfMatch = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Register an adapter, or its next version."""
    with connect(url, admin_key) as client:
        check_id(id)  # first, as the arguments may be swapped
        if "://" in source or not upload:
            record = client.call("PUT", adapter_path(id), if_match, json={"source": source, "pinned": pin})
        elif os.path.isdir(source):
            with progress() as bar:
                record = client.upload(id, Path(source), pin, if_match, bar)
        elif os.path.exists(source):
            raise Problem("adapter_refused", f"{source!r} is a file. Name the folder that PEFT saved.")
        else:
            advice = "For one on the server add --no-upload; for the hub write hf://org/repo."
            raise Problem("source_not_found", f"{source!r} is not a folder here. {advice}")
    _announce(record, as_json)


@adapters_app.command("list")
def list_adapters(
    prefix: Annotated[str, typer.Option(help="Only ids that start with this.")] = "",
    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="NAME[=VALUE]", help="Only ids with this label. Repeatable.")
    ] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """List the adapters."""
    with connect(url, admin_key) as client:
        records = list(client.adapters(prefix, labels or ()))
    if as_json:
        print_json(records)
    elif labels and not records:
        typer.echo("No adapter has those labels.")
    elif not records:
        typer.echo(
            f"No id starts with {prefix!r}."
            if prefix
            else "No adapters. Add one with `loramux adapters add ID FOLDER`."
        )
    else:
        print_table(("ID", "VERSION", "RANK", "SIZE", "PINNED", "CREATED", "TAGS", "LABELS"), map(_listed, records))


def _listed(record: dict[str, Any]) -> tuple[object, ...]:
    tags = "; ".join(f"{name}: {spell_target(target)}" for name, target in record["tags"].items())
    facts = record["id"], record["version"], record["rank"], decimal(record["bytes"]), "yes" * record["pinned"]
    return *facts, _when(record["created"]), tags, "; ".join(spell_labels(record["labels"]))


@adapters_app.command()
def show(id: Id, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show an adapter, its tags, labels and versions, and where those are in memory."""
    with connect(url, admin_key) as client:
        record = client.call("GET", adapter_path(id))
    _announce(record, as_json)
    if as_json:
        return
    typer.echo(f"Modules: {plain(', '.join(record['modules']))}")
    typer.echo(f"Trained on: {plain(record['trained_on'] or 'not recorded')}")
    for name, target in record["tags"].items():
        typer.echo(f"Tag {name}: version {spell_target(target)}")
    for each in spell_labels(record["labels"]):
        typer.echo(f"Label {each}")
    typer.echo(f"ETag: {record['etag']}\n")
    rows = []
    residency = record.get("residency", [])  # a tenant is not told
    for v in record["versions"]:
        places = [f"{at['replica']} ({at['tier']})" for at in residency if at["version"] == v["version"]]
        rows.append((v["version"], v["digest"][:12], v["rank"], _when(v["created"]), v["source"], ", ".join(places)))
    print_table(("VERSION", "DIGEST", "RANK", "CREATED", "SOURCE", "IN MEMORY"), rows)


@adapters_app.command()
def remove(
    id: Id, if_match: IfMatch = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None, as_json: AsJson = False
) -> None:
    """Delete an adapter, with all its versions, tags and labels."""
    with connect(url, admin_key) as client:
        client.call("DELETE", adapter_path(id), if_match)
    if as_json:
        print_json({"id": id, "deleted": True})
    else:
        typer.echo(f"Removed {id}")


def _step_back(record: dict[str, Any]) -> int:
    """The latest version from before the current content was new, but none that a rollback has left behind since."""
    versions, origin = {version["version"]: version for version in record["versions"]}, record["version"]
    while origin in versions and (restored := re.fullmatch("version ([0-9]+)", versions[origin]["source"])):
        if int(restored[1]) >= origin:  # a folder of that name
            break
        origin = int(restored[1])
    left = {version["digest"] for number, version in versions.items() if number >= origin}
    if earlier := [number for number, version in versions.items() if version["digest"] not in left]:
        return int(earlier[-1])
    detail = f"Adapter {record['id']!r} keeps no earlier version to go back to."
    raise Problem("version_not_found", f"{detail} To choose one, name it: `loramux adapters show` lists them.")


@adapters_app.command()
def rollback(
    id: Id,
    version: Annotated[int | None, typer.Argument(min=1, help="By default, one step further back.")] = None,
    if_match: IfMatch = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Make an earlier version's content current again, as the next version."""
    with connect(url, admin_key) as client:
        if version is None:
            current = client.call("GET", adapter_path(id))
            version, if_match = _step_back(current), str(current["version"]) if if_match is None else if_match
        record = client.call("PUT", adapter_path(id), if_match, json={"version": version})
    _announce(record, as_json)
