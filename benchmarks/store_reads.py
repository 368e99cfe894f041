"""What hashing adds to a load from a folder store, and what listing every id costs. Prints JSON lines.

    python -m benchmarks.store_reads [--folder DIR]

Both run in this process, without HTTP or an engine. A load is the real packer reading an adapter from the page cache
into host memory. The ways of loading take turns, as do the stores, so they share whatever else the machine does.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.registry.packer.client import Packer
from loramux.app.registry.store.folder import Folder
from loramux.app.registry.store.records import MARKER, Entry
from loramux.app.registry.store.store import Store
from tests.support.models.tiny import make_adapter, make_model

PAGE = 100


async def in_turn(ways: dict[str, Callable[[], Awaitable[object]]], rounds: int) -> dict[str, float]:
    """The median of each, in milliseconds, after a round that warms up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            began = time.perf_counter()
            await way()
            times[name].append((time.perf_counter() - began) * 1e3)
    return {name: round(statistics.median(samples[1:]), 1) for name, samples in times.items()}


async def loads(root: Path) -> None:
    model = make_model(root / "model", hidden_size=1024, intermediate_size=2816, num_hidden_layers=4)
    source = make_adapter(model, root / "adapter", r=256)
    packer = Packer(EngineSettings(model_folder=str(model), dtype="bfloat16"), "base", create_arena(256 << 20))
    with closing(Folder(root / "store")) as objects:
        async with objects.staging.stage() as staged:
            for path in source.glob("adapter_*"):
                await staged.copy_path(path.name, path)
            await objects.publish(staged, "files/a")

        async def load() -> None:
            parts = [(root / "store/files/a", 1.0)]
            await packer.pack(parts, 0, await packer.measure(parts))

        async def checked(work: Callable[[], Awaitable[None]]) -> None:
            async with objects.checkout("files/a", staged.files):
                await work()

        ways = {"load": load, "hash": partial(checked, partial(asyncio.sleep, 0)), "both": partial(checked, load)}
        megabytes = round(sum(file.size for file in staged.files.values()) / 1e6, 1)
        print(json.dumps({"name": "load_ms", "megabytes": megabytes, **await in_turn(ways, 31)}))
    await packer.close()


async def listings(root: Path) -> None:
    async def walk(store: Store, count: int) -> None:
        cursor = ""
        for _ in range(count // PAGE):
            async with aclosing(store.heads([""], cursor)) as heads:
                cursor = [(await anext(heads)).id for _ in range(PAGE)][-1]

    ways = {}
    for count in 1000, 10_000:
        store = Store(Folder(root / f"store{count}"))
        await store.objects.create(MARKER, b"{}")
        for start in range(0, count, PAGE):
            new = [Entry(id=f"a{n}") for n in range(start, start + PAGE)]
            await asyncio.gather(*(store.append(entry, entry) for entry in new))
        ways[str(count)] = partial(walk, store, count)
    print(json.dumps({"name": "list_ms", **await in_turn(ways, 7)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="where the stores go")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        asyncio.run(loads(Path(folder)))
        asyncio.run(listings(Path(folder)))
