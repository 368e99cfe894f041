"""One run of `loramux bench`: a mix of adapters under a number of clients, and its result."""

from dataclasses import replace
from typing import Literal, get_args

from msgspec import Struct

from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import Percentiles, drive, percentiles
from loramux.app.cli.loadgen.workload import Workload

Mix = Literal["base", "one", "uniform", "zipf"]
MIXES: tuple[Mix, ...] = get_args(Mix)


class Result(Struct):
    mix: Mix
    clients: int
    requests: int
    adapters: int  # how many different ones the requests named
    seconds: float
    input_tokens: int
    output_tokens: int
    input_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None


def measure(client: Client, workload: Workload, mix: Mix) -> Result:
    adapters = workload.adapters[:1] if mix == "one" else workload.adapters
    workload = replace(workload, adapters=adapters, base=mix == "base", zipf=mix == "zipf")
    warm_up = replace(workload, prompt=1, output=min(workload.output, 1), system=0)
    drive(client, warm_up)  # the same adapters, so that none is timed cold
    run = drive(client, workload)
    joined = sum(reply.request.output - len(reply.arrivals) for reply in run.replies)  # came with the token before
    return Result(
        mix=mix,
        clients=workload.clients,
        requests=workload.requests,
        adapters=len({reply.request.adapter for reply in run.replies} - {None}),
        seconds=round(run.seconds, 3),
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        input_tokens_per_second=round(run.input_tokens / run.seconds, 1),
        output_tokens_per_second=round(run.output_tokens / run.seconds, 1),
        first_token_ms=percentiles(run.first_tokens),
        between_tokens_ms=percentiles(run.gaps + [0.0] * joined),
    )
