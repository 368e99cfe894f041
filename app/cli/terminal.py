"""How the commands print."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def console(stderr: bool = False) -> Console:
    """Ids, paths and messages come from users, so none of them is read as markup. Pipes get lines uncut."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 1000
    return screen


def progress() -> Progress:
    screen = console(stderr=True)
    return Progress(console=screen, transient=True, disable=not screen.is_terminal)


def plain(text: object) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def print_json(value: object) -> None:
    typer.echo(msgspec.json.encode(value))


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)
