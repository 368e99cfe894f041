"""`loramux store`: check a store, back it up, or hand it to another base. These need no server."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from loramux.app.cli.terminal import AsJson, plain, print_json, print_table
from loramux.app.common.errors import Problem
from loramux.base_model.config import ModelImpl, ModelRejected

if TYPE_CHECKING:
    from loramux.app.registry.store.check import Report
    from loramux.app.registry.store.records import Marker
    from loramux.app.registry.store.store import Store

store_app = typer.Typer(help="Check, back up or hand over a store of adapters.", no_args_is_help=True)

Location = Annotated[
    str | None,
    typer.Option(
        "--store", envvar="LORAMUX_STORE", help="A folder, s3://, gs:// or az://.", show_default="the base's own"
    ),
]
Model = Annotated[str | None, typer.Option(envvar="LORAMUX_MODEL", help="Without --store, the base whose store it is.")]
Revision = Annotated[str | None, typer.Option(envvar="LORAMUX_REVISION", help="A branch, tag or commit on the hub.")]
Impl = Annotated[ModelImpl, typer.Option(envvar="LORAMUX_MODEL_IMPL", help="The server's implementation of the model.")]


@store_app.command()
def check(
    store: Location = None,
    model: Model = None,
    revision: Revision = None,
    model_impl: Impl = "auto",
    as_json: AsJson = False,
) -> None:
    """Read every kept file against its hash. Exits with 1 if any is damaged."""
    from loramux.app.registry.store.check import check_store

    with _opened(store, model, revision, model_impl) as (opened, _):
        _show(asyncio.run(check_store(opened)), "Checked", as_json)


@store_app.command()
def backup(
    target: Annotated[str, typer.Argument(help="A new folder, or a new prefix in a bucket.")],
    store: Location = None,
    model: Model = None,
    revision: Revision = None,
    model_impl: Impl = "auto",
    as_json: AsJson = False,
) -> None:
    """Copy the store while its servers run. To restore it, give the copy as --store."""
    from loramux.app.registry.store.backup import back_up
    from loramux.app.registry.store.objects import open_objects

    with _opened(store, model, revision, model_impl) as (opened, marker), closing(open_objects(target)) as objects:
        _show(asyncio.run(back_up(opened, marker, objects)), "Copied", as_json)


@store_app.command()
def adopt(
    model: Annotated[str, typer.Argument(help="The new base: a folder or a Hugging Face name.")],
    store: Location = None,
    revision: Revision = None,
    model_impl: Impl = "auto",
    also: Annotated[
        bool, typer.Option("--also", help="It is the same base, quantized otherwise: keep serving the others too.")
    ] = False,
) -> None:
    """Hand the store to another base, such as a fine-tune of its own. Stop its servers first."""
    from loramux.app.registry.packer.base_sampler import sample_base
    from loramux.app.registry.store.base_identity import identify_base
    from loramux.app.registry.store.ownership import add_checkpoint, adopt_store

    with _opened(store, model, revision, model_impl) as (opened, marker):
        folder, change = _model_folder(model, revision, model_impl), add_checkpoint if also else adopt_store
        base, samples = identify_base(folder, model, model_impl), sample_base(folder, model_impl)
        asyncio.run(change(opened.objects, marker, base, samples))
    now = (
        f"is {marker.base.name}'s, and now {model}'s too" if also else f"was {marker.base.name}'s, and is now {model}'s"
    )
    typer.echo(plain(f"The store at {opened.objects.location} {now}."))


def _model_folder(model: str, revision: str | None, impl: ModelImpl) -> Path:
    from loramux.base_model.loader.download import fetch_model

    try:
        return fetch_model(model, revision, impl=impl)
    except ModelRejected as error:
        raise Problem("model_refused", str(error)) from error


@contextmanager
def _opened(
    location: str | None, model: str | None, revision: str | None, impl: ModelImpl
) -> Iterator[tuple["Store", "Marker"]]:
    """A store that exists already. Ends the command with a message and status 1 on any failure."""
    from loramux.app.common.files import resolve_folder
    from loramux.app.registry.store.base_identity import default_store, identify_base
    from loramux.app.registry.store.objects import open_objects
    from loramux.app.registry.store.ownership import read_marker
    from loramux.app.registry.store.records import MARKER
    from loramux.app.registry.store.store import Store

    try:
        if not location:
            if not model:
                raise typer.BadParameter("Give --store, or --model for that base's own store.")
            location = default_store(identify_base(_model_folder(model, revision, impl), model, impl))
        absent = Problem("store_not_found", f"There is no store at {location}. A server's log names its store.")
        if "://" not in location and not os.path.exists(resolve_folder(location) / MARKER):  # opening would make one
            raise absent
        with closing(open_objects(location)) as objects:
            if (marker := asyncio.run(read_marker(objects))) is None:
                raise absent
            yield Store(objects), marker
    except Problem as problem:
        typer.echo(f"Error: {plain(problem.detail)}", err=True)
        raise typer.Exit(1) from None


def _show(report: "Report", done: str, as_json: bool) -> None:
    if as_json:
        print_json(asdict(report))
    else:
        if report.damaged:
            print_table(("ID", "VERSION", "DAMAGE"), ((f.id or "", f.version or "", f.cause) for f in report.damaged))
        whole = f"{report.versions:,} versions whole ({decimal(report.bytes)})"
        typer.echo(f"{done} {report.adapters:,} adapters: {whole}, {len(report.damaged):,} damaged.")
    if report.damaged:
        raise typer.Exit(1)
