"""`loramux bench`: measure a running server with its own adapters."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import convert
from rich.table import Column, Table

from loramux.app.cli.client import DEFAULT_URL, AdminKey, Url, connect
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import Percentiles
from loramux.app.cli.loadgen.measure import MIXES, Mix, Result, measure
from loramux.app.cli.loadgen.workload import Workload
from loramux.app.cli.terminal import AsJson, console, print_json
from loramux.app.common.errors import Problem
from loramux.app.common.heads import Head

PLOT_FORMATS = (".png", ".svg", ".pdf")


def bench(
    adapters: Annotated[
        list[str] | None, typer.Argument(help="Adapter ids, the most popular first.", show_default="the first 1,000")
    ] = None,
    mix: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(MIXES)}. Repeatable.", show_default="all of them")
    ] = None,
    clients: Annotated[list[int] | None, typer.Option(help="At once. Repeatable.", min=1, show_default="16")] = None,
    requests: Annotated[int | None, typer.Option(help="In each run.", min=1, show_default="4 a client")] = None,
    prompt_tokens: Annotated[int, typer.Option(help="The mean. Prompts are random tokens.", min=1)] = 128,
    output_tokens: Annotated[int, typer.Option(help="The mean. 0 times adapters that score.", min=0)] = 64,
    system_tokens: Annotated[int, typer.Option(help="A further prefix, which an adapter's prompts share.", min=0)] = 0,
    group: Annotated[int, typer.Option(help="So many requests in a row have one prompt and adapter.", min=1)] = 1,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0)] = 0,
    top_p: Annotated[float | None, typer.Option(show_default="the model's")] = None,
    top_k: Annotated[int | None, typer.Option(show_default="the model's")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(show_default="the model's")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results, to a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    api_key: Annotated[str | None, typer.Option(envvar="LORAMUX_API_KEY", help="Enough if ids are given.")] = None,
) -> None:
    """Measure a running server's throughput and latency: on the base, one adapter, all in turn, and a Zipf mix."""
    if unknown := set(mix or []) - set(MIXES):
        raise typer.BadParameter(f"{unknown.pop()!r} is not one of {', '.join(MIXES)}.", param_hint="--mix")
    if not temperature and (top_p, top_k) != (None, None):
        raise typer.BadParameter("--top-p and --top-k need one above 0.", param_hint="--temperature")
    if plot:
        check_plot(plot)
    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "repetition_penalty": repetition_penalty}
    sampling = {name: value for name, value in given.items() if value is not None}
    traffic = Workload(prompt=prompt_tokens, output=output_tokens, system=system_tokens, group=group, sampling=sampling)
    key, results = admin_key or api_key, []
    with connect(url, key) as client:
        status = client.call("GET", "/status")
        mixes: list[Mix] = [name for name in MIXES if name in (mix or MIXES)]
        if not adapters and mixes != ["base"]:
            page = client.call("GET", "/admin/adapters", params={"limit": 1000})
            adapters = suited(page["adapters"], generate=output_tokens > 0)
        if (longest := system_tokens + round(1.5 * prompt_tokens) + round(1.5 * output_tokens)) > status["max_context"]:
            detail = f"Requests of up to {longest} tokens do not fit the context of {status['max_context']}."
            raise Problem("prompt_too_long", f"{detail} Lower --prompt-tokens, --system-tokens or --output-tokens.")
        vocabulary = range(status["vocab_size"] // 2)  # an adapter resized to its tokenizer lacks the last ids
        workload = replace(traffic, adapters=adapters or [None], vocabulary=vocabulary)
        streaming = Client(client.http.base_url, key)
        for count in clients or [16]:
            for name in mixes:
                typer.echo(f"Measuring {name} with {count} clients", err=True)
                sized = replace(workload, clients=count, requests=requests or 4 * count)
                results.append(measure(streaming, sized, name))
    if as_json:
        lengths = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "system_tokens": system_tokens}
        print_json({"model": status["model"], **lengths, "group": group, "sampling": sampling, "results": results})
    else:
        console().print(tabulate(results, status["model"]))
    if plot:
        from loramux.app.cli.bench_plot import draw

        draw(results, f"{status['model']}: {system_tokens + prompt_tokens} tokens in, {output_tokens} out", plot)


def suited(records: list[dict[str, Any]], generate: bool) -> list[str]:
    """The ids of those that can generate, or else of those that score."""
    heads = {record["id"]: convert(record.get("head"), Head | None) for record in records}
    if ids := [id for id, head in heads.items() if ((not head or head.generates) if generate else head)]:
        return ids
    if not heads:
        detail = "The server has no adapters. Register some with `loramux adapters add`, or use --mix base."
    elif generate:
        detail = "The server's adapters only score. Time them with --output-tokens 0."
    else:
        detail = "No adapter of the server has a head that scores. To time embeddings, name the adapters."
    raise Problem("no_adapters", detail)


def check_plot(path: Path) -> None:
    """Before the measuring, which may take long."""
    if path.suffix.lower() not in PLOT_FORMATS or not path.parent.is_dir():
        raise typer.BadParameter("Name a .png, .svg or .pdf file in a folder that exists.", param_hint="--plot")
    if not find_spec("matplotlib"):
        raise typer.BadParameter("It needs the `plot` extra: `pip install '.[plot]'`.", param_hint="--plot")


def tabulate(results: list[Result], model: str) -> Table:
    def cell(times: Percentiles | None) -> str:
        return f"{times.p50:,.1f} / {times.p90:,.1f} / {times.p99:,.1f}" if times else "-"

    first = "First token, ms" if results[0].output_tokens else "Reply, ms"
    headers = "Clients", "Adapters", "Tokens/s\nout", "Tokens/s\nin", first, "Between tokens, ms"
    columns = (Column(header, justify="right") for header in headers)
    table = Table("Mix", *columns, title=model, caption="Times are p50 / p90 / p99.")
    for result in results:
        counts = result.clients, result.adapters, result.output_tokens_per_second, result.input_tokens_per_second
        times = cell(result.first_token_ms), cell(result.between_tokens_ms)
        table.add_row(result.mix, *(f"{count:,.0f}" for count in counts), *times)
    return table
