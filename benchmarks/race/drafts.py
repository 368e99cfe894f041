"""The race on the model of `predictable.py`. Run it against a server with `--speculate`, and then against one without.

    python -m benchmarks.race.drafts --adapters DIR/adapters --url URL solo:0.7 light:0.7 sampled:0.7:128 solo:0

Each case is a workload, a rate, and perhaps another number of requests. Before a rate's first case, the adapters answer
other prompts, so that their memories have something to go by. `guesses_right` is measured on the last of those replies:
the share of tokens that the server's own sources, run here, guess from the text before them.
"""

import argparse
import asyncio
import json
import re
from array import array
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import uvloop

from benchmarks.race.predictable import RATES, zone
from benchmarks.race.race import WORKLOADS, load
from loramux.app.cli.loadgen import protocols
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import drive
from loramux.app.cli.loadgen.workload import Workload
from loramux.app.engine.spec_decode.drafter import LEAST_ODDS
from loramux.app.engine.spec_decode.proposer import Proposer
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory

TAUGHT, SCORED = 16, 4  # replies of each adapter before the race, and the last of those, which are scored
COUNTED = "generated", "guessed", "accepted"


def teach(client: Client, workload: Workload) -> list[list[list[int]]]:
    """Returns each adapter's replies."""
    count = len(workload.adapters)
    asked = replace(workload, requests=TAUGHT * count, prompt=64, output=256).draw("taught")

    async def answer() -> list[bytes]:
        posts = (protocols.sglang(request) for [request] in asked)
        return await asyncio.gather(*(client.call("POST", route, body | {"stream": False}) for route, body in posts))

    replies = [json.loads(reply)["output_ids"] for reply in uvloop.run(answer())]
    return [replies[n::count] for n in range(count)]


def guesses_right(taught: list[list[list[int]]]) -> float:
    right = []
    for replies in taught:
        memory = ReplyMemory()
        for n, (first, *rest) in enumerate(replies):
            proposer = Proposer(text := array("i", [first]), SimpleNamespace(prediction=None, memory=0), {0: memory})
            for token in rest:
                if n >= TAUGHT - SCORED:
                    right.append(proposer.propose(1, LEAST_ODDS, []).tokens == [token])
                text.append(token)
                memory.learn(text, len(text) - 1, len(text))
    return round(sum(right) / len(right), 3)


def counters(client: Client) -> list[float]:
    text = uvloop.run(client.call("GET", "/metrics")).decode()
    return [sum(map(float, re.findall(rf"^loramux_{name}_tokens_total\S* (\S+)$", text, re.M))) for name in COUNTED]


def read_case(text: str, vocabulary: int) -> tuple[float, Workload]:
    name, rate, *requests = text.split(":")
    workload = replace(WORKLOADS[name], vocabulary=zone(float(rate), vocabulary))
    return float(rate), replace(workload, requests=int(requests[0])) if requests else workload


def measure(client: Client, workload: Workload, seed: str) -> dict:
    before, run, after = counters(client), drive(client, workload, seed), counters(client)
    generated, guessed, accepted = (later - earlier for earlier, later in zip(before, after, strict=True))
    return {
        "output_tok_s": round(run.output_tokens / run.seconds, 1),
        "wall_s": round(run.seconds, 2),
        "tokens_a_step": round(generated / (generated - accepted), 2),
        "drafts_a_step": round(guessed / (generated - accepted), 2),
    }


def main(arguments: list[str] | None = None, timing=nullcontext) -> None:
    """`timing` makes a context for all that loads the server."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="WORKLOAD:RATE[:REQUESTS]", help=f"the rate is one of {RATES}")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--adapters", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--key", default="race")
    parser.add_argument("--vocabulary", type=int, default=128_256, help="the model's size")
    args = parser.parse_args(arguments)
    client, cases = (
        Client(args.url, args.key, protocols.sglang),
        [read_case(each, args.vocabulary) for each in args.cases],
    )
    adapters = sorted({adapter for _, workload in cases for adapter in workload.adapters})
    for adapter in adapters:
        uvloop.run(load(client, "/load_lora_adapter", args.adapters / adapter))
    warm_up = replace(cases[0][1], adapters=adapters, clients=len(adapters), requests=len(adapters), output=4)
    drive(client, warm_up, "warm")
    speculates = "speculation" in json.loads(uvloop.run(client.call("GET", "/status")))
    widest, taught = dict(sorted(cases, key=lambda case: len(case[1].adapters))), {}
    with timing():
        for case, (rate, workload) in zip(args.cases, cases, strict=True):
            if rate and speculates and rate not in taught:
                taught[rate] = teach(client, widest[rate])
            print(json.dumps({"case": case} | measure(client, workload, case)), flush=True)
    for rate, replies in taught.items():
        print(json.dumps({"rate": rate, "guesses_right": guesses_right(replies)}))


if __name__ == "__main__":
    main()
