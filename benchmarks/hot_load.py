"""What loading adapters costs a running server. Prints one JSON line for each measurement, in under 40 s.

    loramux serve DIR/model --admin-key KEY --adapter-root DIR --store DIR/store \\
        --adapter-memory 2GiB --host-adapter-memory 10GiB
    python benchmarks/hot_load.py http://127.0.0.1:8000 KEY DIR/adapters

The folder holds adapters r16-0 to r16-127 of distinct content. It must lie under an --adapter-root and be
writable: the large adapter is made in it, and removed. Use a server that has no adapters registered.
The device budget must hold the large adapter, yet fewer than --cycle small ones, so that asking for those in
turn always finds the next in host memory but not on the device. Each sample's tier is read from the server.

host_tier      first-token time of an adapter in host memory, against the same one on the device
put_to_token   from sending a PUT to the first token of a request for the new adapter
registering    tokens a second of 64 streams while two new adapters a second are registered, against none;
               the two kinds of window alternate
"""

import argparse
import asyncio
import json
import math
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop

from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.workload import Request

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
STREAM_ADAPTERS = 8


def report(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"name": name} | rounded), flush=True)


def write_large(small: Path, folder: Path, size: float, seed: int) -> None:
    """The small adapter's values, repeated and rotated to a rank that gives about `size` bytes."""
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
            pieces += [values[4 * seed :], *[values] * (times - 1), values[: 4 * seed]]
            offset += len(values) * times
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / WEIGHTS).open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *pieces])
    (folder / CONFIG).write_text(json.dumps(config | {"r": config["r"] * times}))


class Server:
    def __init__(self, client: Client, prompt_tokens: int) -> None:
        self.client, self.prompt_tokens = client, prompt_tokens
        self.ids: list[str] = []
        self.tokens = 0

    async def put(self, folder: Path) -> dict[str, Any]:
        reply = await self.client.call("PUT", f"/admin/adapters/hot/{folder.name}", {"source": str(folder)})
        record: dict[str, Any] = json.loads(reply)
        self.ids.append(record["id"])
        return record

    async def tier(self, id: str) -> str:
        places = json.loads(await self.client.call("GET", f"/admin/adapters/{id}"))["residency"]
        return str(places[0]["tier"]) if places else "store"

    async def generate(self, id: str, tokens: int) -> float:
        """Returns the milliseconds to the first token. Prompts are random, so no cache helps."""
        request = Request(random.choices(range(2, 256), k=self.prompt_tokens), id, tokens)
        return 1e3 * (await self.client.generate(request, self.count)).arrivals[0]

    def count(self, event: bytes) -> None:
        self.tokens += len(json.loads(event).get("output_ids", ()))


async def put_to_token(server: Server, folders: list[Path]) -> list[str]:
    puts, totals = [], []
    for folder in folders:
        start = time.perf_counter()
        record = await server.put(folder)
        puts.append((time.perf_counter() - start) * 1e3)
        totals.append(puts[-1] + await server.generate(record["id"], 1))
    megabytes = (folders[0] / WEIGHTS).stat().st_size / 1e6
    middle = {"put_ms": statistics.median(puts), "first_token_ms": statistics.median(totals)}
    report("put_to_token", file_mb=megabytes, rank=record["rank"], n=len(folders), **middle, max_ms=max(totals))
    return server.ids[-len(folders) :]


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


async def registering(server: Server, ids: list[str], new: Iterator[Path], args: argparse.Namespace) -> None:
    async def stream(n: int) -> None:
        await server.generate(ids[n % len(ids)], 1 + n * args.tokens // args.streams)  # spreads the streams' ends
        while True:
            await server.generate(ids[n % len(ids)], args.tokens)

    async def timed_put(delay: float) -> None:
        await asyncio.sleep(delay)
        start = time.perf_counter()
        await server.put(next(new))
        puts.append((time.perf_counter() - start) * 1e3)

    rates: dict[bool, list[float]] = {False: [], True: []}
    puts: list[float] = []
    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(stream(n)) for n in range(args.streams)]
        await asyncio.sleep(2)
        for busy in [False, True, True, False] * 2:
            start, before = time.perf_counter(), server.tokens
            await asyncio.gather(asyncio.sleep(2), *(timed_put(n / 2) for n in range(4 if busy else 0)))
            rates[busy].append((server.tokens - before) / (time.perf_counter() - start))
        for task in streams:
            task.cancel()
    quiet, loaded = statistics.mean(rates[False]), statistics.mean(rates[True])
    report(
        "registering",
        streams=args.streams,
        quiet_tokens_s=quiet,
        registering_tokens_s=loaded,
        slowdown_percent=100 * (1 - loaded / quiet),
        put_ms=statistics.median(puts),
        quiet_windows=[round(rate) for rate in rates[False]],
        registering_windows=[round(rate) for rate in rates[True]],
    )


async def main(args: argparse.Namespace) -> None:
    small = [args.adapters.resolve() / f"r16-{n}" for n in range(128)]
    large = [Path(tempfile.mkdtemp(prefix="large", dir=small[0].parent)) for _ in range(2)]
    server = Server(Client(args.url, args.key), args.prompt_tokens)
    try:
        await server.generate((await server.put(small[-1]))["id"], 4)  # whatever is slow only the first time
        ids = await put_to_token(server, small[: args.cycle])
        await host_tier(server, ids)
        await registering(server, ids[:STREAM_ADAPTERS], iter(small[args.cycle :]), args)
        writes = (asyncio.to_thread(write_large, small[n], path, args.large, n) for n, path in enumerate(large))
        await asyncio.gather(*writes)
        await put_to_token(server, large)
    finally:
        for folder in large:
            shutil.rmtree(folder)
        for id in server.ids:
            await server.client.call("DELETE", f"/admin/adapters/{id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("key")
    parser.add_argument("adapters", type=Path)
    parser.add_argument("--cycle", type=int, default=28, help="adapters asked for in turn (at most 110)")
    parser.add_argument("--large", type=float, default=1e9, help="bytes of the large adapter")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="that each streamed request makes")
    uvloop.run(main(parser.parse_args()))
