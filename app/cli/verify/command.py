"""`loramux verify`: its flags, and its exit status."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from loramux.app.cli.client import DEFAULT_URL, AdminKey, Url, adapter_path, connect
from loramux.app.cli.releases import download_version
from loramux.app.cli.serve import read_template
from loramux.app.cli.terminal import AsJson, print_json
from loramux.app.cli.verify.examples import built_in, read_examples
from loramux.app.cli.verify.report import describe
from loramux.app.cli.verify.served import ServedModel
from loramux.app.cli.verify.trials import Quantize
from loramux.app.common.errors import Problem
from loramux.app.common.threads import waiting_asleep

MISMATCH, NOT_CHECKED, INCONCLUSIVE = 1, 2, 3


def verify(
    reference: Annotated[str, typer.Argument(metavar="ID", help="ID, ID@VERSION or ID@TAG.")],
    adapter: Annotated[
        Path | None, typer.Option(help="The folder that you evaluated.", show_default="the server's copy")
    ] = None,
    base: Annotated[
        str | None, typer.Option(help="The base that you evaluated on.", show_default="what the adapter's config names")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The base's branch, tag or commit on the hub.")] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="Round the base as a server with this flag does.")] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="The Jinja file that you evaluated with, for an adapter that has none.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Texts or chats, in text, JSON Lines, JSON or CSV.", show_default="built in")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each of the file's texts as a user's message.")] = False,
    limit: Annotated[int, typer.Option(help="Only so many of the file's first prompts.", min=1)] = 32,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where transformers runs.")] = "cpu",
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Compare a running server's logprobs for an adapter with those of transformers and PEFT on this machine.

    Exits with 1 if they differ, with 2 if they cannot be compared, and with 3 if a wrong adapter could look the same.
    """
    template = chat_template and read_template(chat_template)

    def report(problem: Problem) -> None:
        if as_json:
            print_json({"passed": False, "code": problem.code, "detail": problem.detail})

    with connect(url, admin_key, NOT_CHECKED, report) as client, ExitStack() as stack:
        examples = read_examples(prompts, chat, limit) if prompts else []
        record, served = client.call("GET", adapter_path(reference)), ServedModel(client)
        if not (folder := adapter):
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="loramux-verify-")))
            download_version(client, f"{record['id']}@{record['version']}", folder)

        os.environ.update(waiting_asleep())
        from transformers.utils import logging  # these take seconds, so a mistake above is told first

        from loramux.app.cli.verify.reference.files import EvaluatedFiles
        from loramux.app.cli.verify.verification import Verification, doing

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        with doing("read the reference's files"):
            files = EvaluatedFiles(folder, base, revision, quantize, template)
            has_template = bool(files.tokenizer.chat_template)
        verdict = Verification(served, record, files, device).run(examples or built_in(has_template))
    verdict.reference += f", with {adapter}" if adapter else ", with the server's copy of the adapter"
    if as_json:
        print_json(verdict)
    else:
        typer.echo(describe(verdict))
    raise typer.Exit(0 if verdict.passed else MISMATCH if verdict.suspects else INCONCLUSIVE)
