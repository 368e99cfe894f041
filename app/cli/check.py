"""`loramux check`: what a server would say of an adapter, with no server and no GPU."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from loramux.app.cli.terminal import plain
from loramux.base_model.config import ModelImpl, ModelRejected

if TYPE_CHECKING:
    from loramux.app.common.heads import Head
    from loramux.app.registry.packer.protocol import Summary


def check(
    model: Annotated[str, typer.Argument(help="The base: a folder or a Hugging Face name.")],
    adapter: Annotated[str, typer.Argument(help="A folder, or hf://org/repo[@revision][/subfolder].")],
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="What the server computes in. auto is what it picks on a GPU."),
    ] = "auto",
    revision: Annotated[str | None, typer.Option(help="The base's branch, tag or commit on the hub.")] = None,
    model_impl: Annotated[ModelImpl, typer.Option(help="The server's implementation of the model.")] = "auto",
    max_rank: Annotated[int, typer.Option(help="The server's limit.", min=1)] = 1024,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether an adapter would load, what it changes and what it costs. Exits with 1 if it is refused."""
    from loramux.app.registry.packer.offline import inspect_offline  # imports torch, which the other commands need not
    from loramux.lora.adapter import AdapterRejected

    try:
        summary, served_dtype = inspect_offline(model, revision, adapter, dtype, max_rank, model_impl)
    except (AdapterRejected, ModelRejected) as error:
        code = "adapter_refused" if isinstance(error, AdapterRejected) else "model_refused"
        if as_json:
            typer.echo(json.dumps({"loads": False, "code": code, "detail": str(error)}))
        else:
            typer.echo(f"{code.replace('_', ' ').capitalize()}: {plain(error)}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps({"loads": True, "dtype": served_dtype} | msgspec.to_builtins(summary)))
    else:
        typer.echo(f"{adapter} loads on {model}.\n{_describe(summary, served_dtype)}")


def _describe(summary: "Summary", dtype: str) -> str:
    size = f"{summary.bytes / 2**20:,.1f} MiB" if summary.bytes >= 2**20 else f"{summary.bytes / 2**10:,.1f} KiB"
    rows = [
        ("Kind", ", ".join(summary.kinds)),
        ("Rank", summary.rank),
        ("Changes", ", ".join(summary.modules) or "nothing"),
        ("Memory", f"{size} in {dtype}, on the host and again on the device"),
        ("Vocabulary", f"{summary.vocab_size:,} tokens"),
        ("Acts from", summary.invocation_tokens and f"the prompt's last {summary.invocation_tokens}"),
        ("Head", summary.head and _describe_head(summary.head)),
        ("Own files", ", ".join(summary.text_files)),
        ("Trained on", summary.trained_on),
        *(("Warning", warning) for warning in summary.warnings),
    ]
    return "\n".join(f"  {label:<11} {plain(value)}" for label, value in rows if value)


def _describe_head(head: "Head") -> str:
    labels = ", ".join(head.labels[:8]) + (f" and {len(head.labels) - 8:,} more" if head.labels[8:] else "")
    pad = "" if head.pad_token_id is None else f"; pad token {head.pad_token_id}"
    return f"{head.kind}: {labels}; activation {head.activation}{pad}"
