"""The `loramux` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from loramux.app.cli.adapters import adapters_app
from loramux.app.cli.batch.command import batch
from loramux.app.cli.bench import bench
from loramux.app.cli.check import check
from loramux.app.cli.demo import demo
from loramux.app.cli.doctor import doctor
from loramux.app.cli.foreign_flags import AdvisingCommand
from loramux.app.cli.generate import generate
from loramux.app.cli.serve import serve
from loramux.app.cli.store import store_app
from loramux.app.cli.verify.command import verify
from loramux.app.common.startup import keep_hub_kernels_out
from loramux.app.common.threads import limit_threads

# Rich's own markup would take the brackets in a help text for tags.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
from_environment = {"auto_envvar_prefix": "LORAMUX"}
passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(cls=AdvisingCommand, context_settings=from_environment)(serve)
app.command(cls=AdvisingCommand, context_settings=from_environment | passed_on)(demo)
app.add_typer(adapters_app, name="adapters")
app.add_typer(store_app, name="store")
app.command()(generate)
app.command()(batch)
app.command()(check)
app.command()(doctor)
app.command()(verify)
app.command()(bench)


def show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"loramux {version('loramux')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", callback=show_version, help="Print the version.")] = False,
) -> None:
    """Serve thousands of PEFT LoRA adapters on one quantized base model."""


def main() -> None:
    limit_threads()
    keep_hub_kernels_out()
    app(prog_name="loramux")
