"""What loading adapters costs a running server. Prints one JSON line for each measurement, in under 25 s.

    python -m benchmarks.race.synth llama-8b DIR
    loramux serve DIR/model --admin-key KEY --adapter-root DIR --store DIR/store --keep-versions 2 --sweep-after 1 \\
        --adapter-memory 2GiB --host-adapter-memory 4GiB
    python -m benchmarks.hot_load http://127.0.0.1:8000 KEY DIR/adapters

Use a server that has no adapters registered. The adapters that are pushed again and again are made in --scratch, which
must lie under an --adapter-root, and are removed. The device budget must hold the large adapter, yet fewer than --cycle
small ones, so that asking for those in turn always finds the next in host memory but not on the device. The host's must
hold all of those, and at most four large ones. Each sample's tier is read from the server.

put_to_token   from sending a PUT of new content to the first token of a request for it
host_tier      first-token time of an adapter in host memory, against the same one on the device
store_tier     first-token time of an adapter that is only in the store, with the check of its hashes
pushing        what a workload of the race loses while new versions are pushed, each followed by a request for one
               token. Its sequences keep their adapters. Seconds with and without pushes alternate
"""

import argparse
import asyncio
import json
import math
import os
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.race.race import WORKLOADS
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.workload import Request

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
MOST_SEQUENCES = 255  # which leaves one of a server's 256 slots to the request that follows a push
SETTLING = 16  # tokens of the sequence that started last, after which every prompt has run
OUTPUT = 4096  # tokens, which no sequence reaches before it is cancelled


def report(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"name": name} | rounded), flush=True)


def write_large(small: Path, folder: Path, size: float) -> None:
    """The small adapter's values, repeated to a rank that gives about `size` bytes."""
    data = (small / WEIGHTS).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    config = json.loads((small / CONFIG).read_text())
    times = min(math.ceil(size / len(data)), 1024 // config["r"])
    header, pieces, offset = {}, [], 0
    for name, tensor in json.loads(data[8:start]).items():
        if name != "__metadata__":
            (rows, columns), (first, last) = tensor["shape"], tensor["data_offsets"]
            values = memoryview(data)[start + first : start + last]
            shape = [rows * times, columns] if "lora_A" in name else [rows, columns * times]
            header[name] = tensor | {"shape": shape, "data_offsets": [offset, offset + len(values) * times]}
            pieces += [values] * times
            offset += len(values) * times
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / WEIGHTS).open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *pieces])
    (folder / CONFIG).write_text(json.dumps(config | {"r": config["r"] * times}))


def train(folder: Path) -> Path:
    """Makes the content new, by the low bytes of its last four values. They are bfloat16."""
    with (folder / WEIGHTS).open("r+b") as file:
        for back in range(2, 10, 2):
            file.seek(-back, os.SEEK_END)
            file.write(random.randbytes(1))
    return folder


def megabytes(folder: Path) -> int:
    return round((folder / WEIGHTS).stat().st_size / 1e6)


class Server:
    def __init__(self, client: Client, prompt_tokens: int) -> None:
        self.client, self.prompt_tokens = client, prompt_tokens
        self.ids: set[str] = set()

    async def push(self, folder: Path) -> tuple[float, float]:
        """The milliseconds to the PUT's answer, and to the first token."""
        start = time.perf_counter()
        self.ids.add(id := id_of(folder))
        await self.client.call("PUT", f"/admin/adapters/{id}", {"source": str(folder)})
        put = 1e3 * (time.perf_counter() - start)
        return put, put + await self.generate(id, 1)

    async def delete(self, ids: set[str]) -> None:
        for id in ids:
            await self.client.call("DELETE", f"/admin/adapters/{id}")
        self.ids = self.ids - ids

    async def tier(self, id: str) -> str:
        return json.loads(await self.client.call("GET", f"/admin/adapters/{id}"))["tier"] or "store"

    async def generate(self, id: str, tokens: int) -> float:
        """Returns the milliseconds to the first token. Prompts are random, so no cache helps."""
        request = Request(random.choices(range(2, 256), k=self.prompt_tokens), id, tokens)
        return 1e3 * (await self.client.generate(request)).arrivals[0]


def id_of(folder: Path) -> str:
    return f"hot/{folder.name}"


def report_pushes(name: str, folder: Path, pushes: list[tuple[float, float]], **more: Any) -> None:
    puts, totals = zip(*pushes, strict=True)
    config = json.loads((folder / CONFIG).read_text())
    kind = {"file_mb": megabytes(folder), "rank": config["r"], "dora": config.get("use_dora", False), "n": len(pushes)}
    middle = {"put_ms": statistics.median(puts), "first_token_ms": statistics.median(totals)}
    report(name, **more, **kind, **middle, max_ms=max(totals))


async def put_to_token(server: Server, folders: list[Path]) -> None:
    report_pushes("put_to_token", folders[0], [await server.push(folder) for folder in folders])


async def host_tier(server: Server, ids: list[str]) -> None:
    pairs = []
    for id in ids * 2:
        if await server.tier(id) == "host":
            pairs.append((await server.generate(id, 1), await server.generate(id, 1)))
    if not pairs:
        report("host_tier", error="No adapter was in host memory only. Lower --adapter-memory, or raise --cycle.")
        return
    extra = sorted(host - device for host, device in pairs)
    host_ms, device_ms = (statistics.median(times) for times in zip(*pairs, strict=True))
    extras = {"extra_ms": statistics.median(extra), "extra_p90_ms": extra[len(extra) * 9 // 10]}
    report("host_tier", n=len(pairs), host_ms=host_ms, device_ms=device_ms, **extras)


async def store_tier(server: Server, folders: list[Path]) -> None:
    times = [await server.generate(id, 1) for id in map(id_of, folders) if await server.tier(id) == "store"]
    if times:
        report("store_tier", file_mb=megabytes(folders[0]), n=len(times), first_token_ms=statistics.median(times))
    else:
        report("store_tier", error="No adapter had left host memory. Lower --host-adapter-memory.")


async def pushing(server: Server, name: str, folder: Path, rate: int) -> None:
    """All sequences decode in every step, so the tokens of one that is streamed count the steps."""
    workload = replace(WORKLOADS[name], requests=min(WORKLOADS[name].clients, MOST_SEQUENCES))
    drawn = [first for first, *_ in workload.draw(None)]
    *others, last = (replace(each, adapter=f"hot/{each.adapter}", output=OUTPUT) for each in drawn)
    steps: list[float] = []
    pushes: list[tuple[float, float]] = []

    async def push(delay: float) -> None:
        await asyncio.sleep(delay)
        pushes.append(await server.push(train(folder)))

    async def more_steps(count: int) -> None:
        count += len(steps)
        while len(steps) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def count(event: bytes) -> None:
        steps.extend(time.perf_counter() for _ in json.loads(event).get("output_ids", ()))

    async with asyncio.TaskGroup() as group:
        running = [group.create_task(server.client.generate(each)) for each in others]
        await asyncio.sleep(0.2)
        running.append(group.create_task(server.client.generate(replace(last, logprobs=False), count)))
        await more_steps(SETTLING)
        edges = [time.perf_counter()]
        for busy in False, True, True, False:  # steps get longer as the sequences do, which this order cancels
            await asyncio.gather(asyncio.sleep(1), *(push(n / rate) for n in range(rate if busy else 0)))
            edges.append(time.perf_counter())
        await more_steps(1)
        for task in running:
            task.cancel()
    rates = len(drawn) * np.diff(np.interp(edges, steps, range(len(steps)))) / np.diff(edges)
    lost = float(100 * (1 - rates[1:3].sum() / rates[::3].sum()))
    figures = {"workload": name, "pushes_a_second": rate, "lost_percent": lost, "tokens_s": rates.round().tolist()}
    report_pushes("pushing", folder, pushes, **figures)


async def measure(args: argparse.Namespace, scratch: Path) -> None:
    def named(prefix: str, count: int) -> list[Path]:
        return [args.adapters / f"{prefix}{n}" for n in range(count)]

    small, wide = named("r16-", args.cycle), named("r128-", 2)
    policy, dora, large = scratch / "policy", scratch / "dora", scratch / "large"
    server = Server(Client(args.url, args.key), args.prompt_tokens)
    try:
        await server.push(train(policy))  # whatever is slow only the first time
        await put_to_token(server, small)
        if args.only != "pushing":
            await host_tier(server, list(map(id_of, small)))
        await server.delete(set(map(id_of, small[8:])))
        if args.only != "pushing":
            report_pushes("put_to_token", dora, [await server.push(train(dora)) for _ in range(4)])
            await put_to_token(server, wide)
            report_pushes("put_to_token", large, [await server.push(train(large)) for _ in range(4)])
            await store_tier(server, small[:8])
            await store_tier(server, wide[:1])
        if args.only != "loading":
            await pushing(server, "rollout", large, 1)
            await pushing(server, "rollout", policy, 1)
            await pushing(server, "eight", policy, 2)
    finally:
        await server.delete(server.ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("key")
    parser.add_argument("adapters", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", choices=["loading", "pushing"], help="the first three measurements, or the last")
    parser.add_argument("--scratch", type=Path, help="by default the adapters' folder")
    parser.add_argument("--cycle", type=int, default=28, help="adapters asked for in turn (8 to 128)")
    parser.add_argument("--large", type=float, default=1e9, help="bytes of the large adapter")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pushed", dir=args.scratch or args.adapters) as made:
        scratch = Path(made).resolve()
        shutil.copytree(args.adapters / "r16-0", scratch / "policy")
        shutil.copytree(args.adapters / "r16-dora0", scratch / "dora")
        (scratch / "large").mkdir()
        write_large(args.adapters / "r16-0", scratch / "large", args.large)
        uvloop.run(measure(args, scratch))


if __name__ == "__main__":
    main()
