"""The `loramux` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from loramux.app.cli.adapters import adapters_app
from loramux.app.cli.generate import generate
from loramux.app.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings={"auto_envvar_prefix": "LORAMUX"})(serve)
app.add_typer(adapters_app, name="adapters")
app.command()(generate)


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
    app(prog_name="loramux")
