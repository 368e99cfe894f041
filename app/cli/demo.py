"""`loramux demo`: a small model, two adapters trained on the spot, and one prompt answered three ways."""

import asyncio
import json
import shlex
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

import httpx
import typer
from platformdirs import user_cache_path
from rich.console import Console
from rich.table import Table

from loramux.app.cli.client import authorization, check
from loramux.app.cli.demo_data import EDITION, STYLES
from loramux.app.cli.terminal import plain
from loramux.app.common.child_process import Child, python_module
from loramux.app.common.startup import CannotStart, keep_torch_out
from loramux.app.common.threads import waiting_asleep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why do cats purr?"


def demo(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs --admin-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.", min=0, max=65535)] = 8000,
    admin_key: Annotated[str | None, typer.Option(help="The bearer token for every route.")] = None,
    device: Annotated[Literal["auto", "cuda", "cpu"], typer.Option(help="Where to serve.")] = "cpu",
) -> None:
    """Train two small adapters, answer one prompt three ways in one batch, and keep serving.

    Needs no GPU and no Redis. Other flags are passed to `serve`.
    """
    from loramux.app.common.hardware import choose_device
    from loramux.app.server.launch import take_port
    from loramux.base_model.config import ModelRejected
    from loramux.base_model.loader.download import fetch_model

    keep_torch_out()
    try:
        take_port(host, port, bool(admin_key)).close()  # fail now, not after the training
        choose_device(device)
        typer.echo(f"Fetching {MODEL} (270 MB, once)", err=True)
        model = fetch_model(MODEL)
    except (CannotStart, ModelRejected) as error:
        raise SystemExit(f"Error: {error}") from None
    folder = user_cache_path("loramux") / f"demo-{EDITION}"
    if missing := [style for style in STYLES if not (folder / style).is_dir()]:
        typer.echo(f"Training with PEFT, for a minute or two. The adapters are kept in {folder}", err=True)
        run_trainer(model, folder, missing)
    flags = ["--host", host, "--port", str(port), "--device", device, *([f"--admin-key={admin_key}"] * bool(admin_key))]
    flags += ["--log-requests", "none"]  # they would break into the answers
    flags += [f"--adapter={style}={folder / style}" for style in STYLES]
    show = partial(show_answers, key=admin_key)
    context.find_root().command.main(["serve", MODEL, *flags, *context.args], "loramux", obj={"on_ready": show})


def run_trainer(model: Path, folder: Path, styles: list[str]) -> None:
    """Train an adapter of each style into `folder`, in a process of its own, as this one must stay free of torch."""
    command = python_module("loramux.app.cli.demo_training")
    trainer: Child[None, None] = Child(command, (model, folder, styles), None, environment=waiting_asleep())
    try:
        with closing(trainer):
            status = trainer.process.wait()
    finally:
        Console(stderr=True).show_cursor()  # a progress bar that is interrupted leaves it hidden
    if status:
        raise SystemExit(f"Error: the training ended with status {status}. Run the demo again to resume it.")


async def show_answers(url: str, key: str | None) -> None:
    own = httpx.AsyncHTTPTransport(verify=False)  # this process's own port, by an address that no certificate names
    async with httpx.AsyncClient(base_url=url, headers=authorization(key), timeout=600, transport=own) as http:
        # One that was deleted in an earlier run stays deleted.
        styles = [style for style in STYLES if (await http.get(f"/admin/adapters/{style}")).status_code != 404]
        steps = check(await http.get("/status")).json()["steps"]
        answers = await asyncio.gather(*(http.post("/generate", json=ask(adapter)) for adapter in (None, *styles)))
        replies = [check(answer).json() for answer in answers]
        steps = check(await http.get("/status")).json()["steps"] - steps

    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    table = Table("adapter_id", QUESTION, caption=f"{tokens} tokens in {steps} shared steps", show_lines=True)
    for adapter, reply in zip((None, *styles), replies, strict=True):
        ellipsis = "…" if reply["finish_reason"] == "length" else ""
        table.add_row(adapter or "none", plain(" ".join(reply["text"].split())) + ellipsis)
    Console(markup=False, emoji=False, highlight=False).print(table)

    curl = shlex.join(["curl", *(["-H", f"Authorization: Bearer {key.strip()}"] if key else [])])
    lines = [f"{curl} {url}/generate -d {shlex.quote(json.dumps(ask(style)))}" for style in styles]
    console = f"{url}/?{urlencode({'compare': styles}, doseq=True)}"
    invitation = f"\nStill serving (Ctrl-C stops it). The console is at {console}\nOr try:"
    typer.echo("\n\n".join([invitation, *lines, f"{curl} {url}/admin/adapters\n"]))


def ask(adapter: str | None) -> dict[str, object]:
    return {"adapter_id": adapter, "messages": [{"role": "user", "content": QUESTION}], "max_new_tokens": 48}
