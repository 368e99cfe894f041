"""What speculation gains on the model of `predictable.py`: the race against two servers, one after the other.

    python -m benchmarks.race.drafts --adapters DIR/adapters --url URL --plain URL solo:0.7 light:0.7 sampled:0.7 solo:0

The server at --plain has `--speculate 0`. Each case is a workload and a rate. The adapters first answer other prompts,
so that their memories have something to go by. `guesses_right` is measured on some of those replies: the share of
tokens that the server's own sources, run here, guess from the text before them.
"""

import argparse
import asyncio
import json
import re
from array import array
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import uvloop

from benchmarks.race.predictable import RATES, zone
from benchmarks.race.race import WORKLOADS, load, measure
from loramux.app.cli.loadgen import protocols
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import drive
from loramux.app.cli.loadgen.workload import Workload
from loramux.app.engine.spec_decode.drafter import LEAST_ODDS
from loramux.app.engine.spec_decode.proposer import Proposer
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory

TAUGHT, SCORED = 16, 8  # replies of each adapter before the race, and further ones that `guesses_right` is measured on
COUNTED = "generated", "guessed", "accepted"


def guesses_right(client: Client, workload: Workload) -> float:
    async def replies() -> list[bytes]:
        asked = replace(workload, adapters=workload.adapters[:1], requests=TAUGHT + SCORED, prompt=256).draw("scored")
        posts = (protocols.sglang(request) for [request] in asked)
        return await asyncio.gather(*(client.call("POST", route, body | {"stream": False}) for route, body in posts))

    memory, right = ReplyMemory(), []
    for n, reply in enumerate(uvloop.run(replies())):
        first, *rest = json.loads(reply)["output_ids"]
        proposer = Proposer(text := array("i", [first]), SimpleNamespace(prediction=None, memory=0), {0: memory})
        for token in rest:
            if n >= TAUGHT:
                right.append(proposer.propose(1, LEAST_ODDS, []).tokens == [token])
            text.append(token)
            memory.learn(text, len(text) - 1, len(text))
    return round(sum(right) / len(right), 3)


def teach(client: Client, workload: Workload) -> None:
    replies = TAUGHT * len(workload.adapters)
    drive(client, replace(workload, clients=min(replies, 128), requests=replies, prompt=64, output=256), "taught")


def counters(client: Client) -> list[float]:
    text = uvloop.run(client.call("GET", "/metrics")).decode()
    return [sum(map(float, re.findall(rf"^loramux_{name}_tokens_total\S* (\S+)$", text, re.M))) for name in COUNTED]


def compare(client: Client, plain: Client, workload: Workload, seed: str) -> dict:
    before, run, after = counters(client), measure(client, workload, seed), counters(client)
    without = measure(plain, workload, seed)
    generated, guessed, accepted = (later - earlier for earlier, later in zip(before, after, strict=True))
    return {
        "output_tok_s": round(run.output_tokens / run.seconds),
        "plain_tok_s": round(without.output_tokens / without.seconds),
        "gain": round(without.seconds / run.seconds, 3),
        "tokens_a_step": round(generated / (generated - accepted), 2),
        "drafts_a_step": round(guessed / (generated - accepted), 2),
    }


def main(arguments: list[str] | None = None, ready=lambda: None) -> None:
    """`ready` is called once, before anything is timed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="WORKLOAD:RATE", help=f"the rate is one of {RATES}")
    parser.add_argument("--url", required=True)
    parser.add_argument("--plain", required=True)
    parser.add_argument("--adapters", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--key", default="race")
    parser.add_argument("--vocabulary", type=int, default=128_256, help="the model's size")
    args = parser.parse_args(arguments)
    client, plain = (Client(url, args.key, protocols.sglang) for url in (args.url, args.plain))
    cases = [(name, float(rate)) for name, rate in (case.split(":") for case in args.cases)]
    workloads = [replace(WORKLOADS[name], vocabulary=zone(rate, args.vocabulary)) for name, rate in cases]
    for adapter in sorted({adapter for workload in workloads for adapter in workload.adapters}):
        for each in client, plain:
            uvloop.run(load(each, "/load_lora_adapter", args.adapters / adapter))
    widest = sorted(zip(cases, workloads, strict=True), key=lambda pair: len(pair[1].adapters))
    right = {}
    for rate, workload in {rate: workload for (_, rate), workload in widest}.items():
        if rate:
            teach(client, workload)
        right[rate] = guesses_right(plain, workload)
    ready()
    for n, ((name, rate), workload) in enumerate(zip(cases, workloads, strict=True)):
        figures = compare(client, plain, workload, f"{name}{n}")
        print(json.dumps({"workload": name, "guesses_right": right[rate]} | figures), flush=True)


if __name__ == "__main__":
    main()
