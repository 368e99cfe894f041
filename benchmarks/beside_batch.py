"""The first token of the race's `light`, alone and beside a running `loramux batch`.

    python -m benchmarks.race.synth llama-8b DIR
    loramux serve DIR/model --port 30000 --admin-key race --adapter-root DIR
    python -m benchmarks.beside_batch --adapters DIR/adapters

It prints one JSON line. The exit status is 1 unless the median beside the batch is under twice the median alone.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx
import uvloop

from benchmarks.race.race import PROTOCOLS, WORKLOADS, load, measure, summarize
from loramux.app.cli.loadgen import protocols
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import drive
from tests.support.server.batch_files import request_line, running_batch
from tests.support.server.serving import wait_until


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--adapters", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--key", default="race")
    parser.add_argument("--batch", choices=WORKLOADS, default="distinct", help="whose requests the file has")
    parser.add_argument("--lines", type=int, default=10_000, help="enough to outlast the measuring")
    parser.add_argument("--requests", type=int, default=96, help="of `light`")
    args = parser.parse_args(arguments)
    light = replace(WORKLOADS["light"], requests=args.requests)
    backlog = replace(WORKLOADS[args.batch], requests=args.lines)
    protocol, route = PROTOCOLS["sglang"]
    client = Client(args.url, args.key, protocol)
    for adapter in sorted({*light.adapters, *backlog.adapters} - {None}):
        uvloop.run(load(client, route, args.adapters / adapter))
    figures = {"alone": summarize(measure(client, light, "alone"), [])}

    def generated() -> int:
        status = httpx.get(f"{args.url}/status", headers={"Authorization": f"Bearer {args.key}"}).raise_for_status()
        return status.json()["generated_tokens"]

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for n, (request, *_) in enumerate(backlog.draw("batch")):
                path, body = protocols.native(request)
                print(request_line(str(n), body | {"stream": False}, path), file=file)
        with running_batch(args.url, source, target, key=args.key) as batch:
            wait_until(lambda: batch.poll() is not None or (target.exists() and target.stat().st_size), 600)
            drive(client, replace(light, requests=light.clients, output=16), "warm beside")
            before, started = generated(), time.perf_counter()
            run = drive(client, light, "beside")
            tokens, seconds = generated() - before - run.output_tokens, time.perf_counter() - started
            if batch.poll() is not None:
                raise SystemExit("The batch ended before the measuring did. Raise --lines.")
    figures["beside"] = summarize(run, [])
    ratio = figures["beside"]["ttft_ms_p50"] / figures["alone"]["ttft_ms_p50"]
    print(json.dumps(figures | {"batch_output_tok_s": round(tokens / seconds), "ttft_ratio": round(ratio, 2)}))
    return int(ratio >= 2)


if __name__ == "__main__":
    raise SystemExit(main())
