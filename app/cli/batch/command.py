"""`loramux batch`: run a file of requests against a server, and go on where an earlier run stopped."""

import resource
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import typer
import uvloop
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from loramux.app.cli.batch.ledger import Ledger, open_ledger
from loramux.app.cli.batch.lines import OutputLine, read_input
from loramux.app.cli.batch.output import OutputFile, open_output
from loramux.app.cli.batch.sender import Sender
from loramux.app.cli.client import DEFAULT_URL, EitherKey, Url, connect, trusted
from loramux.app.cli.terminal import AsJson, console, plain, print_json
from loramux.app.common.priority import BACKGROUND, HIGHEST, PRIORITY_HEADER

REPORT = 10.0  # seconds between lines of progress, where there is no terminal for a bar
SPARE_FILES = 64


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line, in OpenAI's format.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="The results. Those that it has already stand.")],
    concurrency: Annotated[int, typer.Option(help="Requests at once: twice what the server runs.", min=1)] = 512,
    priority: Annotated[
        int, typer.Option(help="The lower number runs sooner.", min=HIGHEST, max=BACKGROUND, show_default="the lowest")
    ] = BACKGROUND,
    wait: Annotated[int, typer.Option(help="Seconds to wait for a server that is loading or has gone.", min=0)] = 1800,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Send lines that got errors again.")] = False,
    url: Url = DEFAULT_URL,
    api_key: EitherKey = None,
    as_json: AsJson = False,
) -> None:
    """Run a file of requests on a running server, in its idle time. After a stop, the same command goes on."""
    with connect(url, api_key) as client, open_ledger() as ledger:
        ledger.load(read_input(source))
        with open_output(target, ledger) as output:
            output.resume(retry_failed)
            if kept := ledger.completed + ledger.failed:
                typer.echo(f"{kept:,} of {ledger.total:,} lines have their results already.", err=True)
            for line, result in ledger.open_bad_lines():
                output.append(line, result)
            if ledger.completed + ledger.failed < ledger.total:
                send_all(client.http, priority, room_for(concurrency), wait, ledger, output)
            output.finish()
    typer.echo(f"{ledger.completed:,} of {ledger.total:,} lines succeeded.", err=True)
    if error := ledger.first_error:
        typer.echo(f"{ledger.failed:,} failed. The first is line {error.line}: {plain(error.message)}", err=True)
        typer.echo("Mend those and run the command again. --retry-failed also sends unchanged ones.", err=True)
    if as_json:
        print_json({"total": ledger.total, "completed": ledger.completed, "failed": ledger.failed})


def send_all(
    http: httpx.Client, priority: int, concurrency: int, wait: int, ledger: Ledger, output: OutputFile
) -> None:
    headers = httpx.Headers(http.headers)
    headers.update({"Content-Type": "application/json", PRIORITY_HEADER: str(priority)})
    tls = trusted()  # once, as it reads every certificate
    new_client = partial(httpx.AsyncClient, base_url=http.base_url, headers=headers, timeout=http.timeout, verify=tls)
    screen, reported = console(stderr=True), time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[failed]} failed"), TimeRemainingColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("", total=ledger.total, completed=ledger.completed + ledger.failed, failed=ledger.failed)

        def record(line: int, result: OutputLine) -> None:
            nonlocal reported
            output.append(line, result)
            done = ledger.completed + ledger.failed
            bar.update(task, completed=done, failed=ledger.failed)
            if bar.disable and time.monotonic() >= reported + REPORT:
                reported = time.monotonic()
                screen.print(f"{done:,} of {ledger.total:,} lines, {ledger.failed:,} failed")

        sender = Sender(new_client, concurrency, wait, record, lambda message: screen.print(plain(message)))
        uvloop.run(sender.run(ledger.open_jobs()))


def room_for(connections: int) -> int:
    """Raise the limit on open files for so many. Returns how many it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + SPARE_FILES if hard == resource.RLIM_INFINITY else min(connections + SPARE_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - SPARE_FILES, 1)
