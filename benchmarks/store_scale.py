"""Start-up, a PUT and a request on a store of 10 adapters and on one of 10,000. Prints JSON lines.

    python -m benchmarks.store_scale [--many 10000] [--folder DIR]

It runs on the CPU with a tiny model, where the store's share of each cost is largest. Both stores are filled
through the admin route with distinct adapters. Servers start one at a time, in turn; for the other figures
both run and are asked alternately, so that they share whatever else the machine is doing.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.models.tiny import make_adapter, make_model
from tests.support.server.serving import Server, serve

FEW, FILLERS = 10, 4
ROOM = 80 << 10  # bytes for each adapter, whose rank is padded to 8


def distinct(template: Path, name: str, number: int) -> Path:
    """Its last weight spells the number."""
    folder = shutil.copytree(template, template.with_name(name), dirs_exist_ok=True)
    with (folder / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(number.to_bytes(3, "little"))
    return folder


def fill(server: Server, template: Path, count: int) -> None:
    def part(first: int) -> None:
        for n in range(first, count, FILLERS):
            server.add(f"a{n}", distinct(template, f"filler{first}", n))

    with ThreadPoolExecutor(FILLERS) as threads:
        list(threads.map(part, range(FILLERS)))


def main(args: argparse.Namespace, root: Path) -> None:
    model = make_model(root / "model")
    template = make_adapter(model, root / "template", r=2)
    counts = FEW, args.many
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def start(count: int):
        for_all = (args.many + FEW) * ROOM
        budgets = "--host-adapter-memory", for_all, "--adapter-memory", args.adapter_memory or for_all
        return serve(model, "--store", root / f"store{count}", *budgets)

    @contextmanager
    def timed(name: str, count: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        times[name][count].append((time.perf_counter() - began) * 1e3)

    def ask(server: Server, name: str, count: int, id: str) -> None:
        with timed(name, count):
            server.generate(input_ids=random.choices(range(256), k=16), adapter_id=id, max_new_tokens=1)

    def in_turn(turn: int) -> tuple[int, ...]:
        return counts[:: 1 if turn % 2 else -1]

    for turn in range(args.starts + 1):
        for count in in_turn(turn):
            began = time.perf_counter()
            with start(count) as server:
                if not turn:
                    fill(server, template, count)
                    continue
                times["start_up"][count].append((time.perf_counter() - began) * 1e3)
                for n in random.sample(range(count), FEW):
                    ask(server, "request_from_store", count, f"a{n}")

    with start(FEW) as few, start(args.many) as many:
        servers = dict(zip(counts, (few, many), strict=True))
        for count, server in servers.items():  # the large one's caches fill too
            for n in range(count):
                ask(server, "warming", count, f"a{n}")
            held = server.http.get("/status").json()["host_adapters"]
            assert held == count, f"Host memory holds only {held} of {count}, so requests would load from the store."
        del times["warming"]
        for turn in range(args.samples):
            source = distinct(template, "new", args.many + turn)
            for count in in_turn(turn):
                ask(servers[count], "request_from_memory", count, f"a{count - 1 - turn % FEW}")
                with timed("put", count):
                    servers[count].add("new", source)
                servers[count].http.delete("/admin/adapters/new").raise_for_status()
                ask(servers[count], "request_any_adapter", count, f"a{random.randrange(count)}")

    for name, samples in times.items():
        small, large = (statistics.median(samples[count]) for count in counts)
        figures = {f"ms_with_{FEW}": round(small, 2), f"ms_with_{args.many}": round(large, 2)}
        print(json.dumps({"name": name, "n": len(samples[FEW]), **figures, "ratio": round(large / small, 3)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--many", type=int, default=10_000)
    parser.add_argument("--starts", type=int, default=7)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--adapter-memory", help="the default holds them all")
    parser.add_argument("--folder", help="where the stores go")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        main(arguments, Path(folder))
