"""The figures of docs/fleet.md. Each starts a real fleet on the CPU, on a Ray that stays on this machine.

python -m benchmarks.fleet routing    loads from the store and balance, against round-robin
python -m benchmarks.fleet bucket     the first token of an adapter that is only in the bucket
python -m benchmarks.fleet ingress    what the ingress alone can carry, with token_source.py in place of the engines
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import http_side
from loramux.app.cli.loadgen.client import Client
from tests.support.models.tiny import make_adapter, make_model
from tests.support.server.fleets import (
    HOLDS_A_THIRD,
    by_replica,
    drive,
    register_many,
    replicas_of,
    serve_fleet,
    url_of,
    zipf,
)
from tests.support.server.registry_rig import variant
from tests.support.server.services import redis_server, s3_server
from tests.support.server.serving import serve

SAMPLES = 7
WITH_TOKEN_SOURCE = """
import sys
from loramux.app.cli.main import app
app(["serve", *sys.argv[2:]], obj={"engine_command": (sys.executable, sys.argv[1], "0.012")})
"""


def routing(root: Path) -> None:
    model = make_model(root / "model")
    with (
        redis_server(root) as redis,
        serve_fleet(model, 3, "--redis-url", redis.url, "--host-adapter-memory", HOLDS_A_THIRD) as server,
    ):
        traffic = zipf(register_many(server, make_adapter(model, root / "a"), root), 3000)
        for how in "residency", "round-robin", "hash":
            if how == "hash":
                redis.stop()
            loads, busiest = drive(server, traffic, round_robin=how == "round-robin")
            print(f"{how}: {loads} loads in {len(traffic)} requests; the busiest replica has {busiest:.2f} of the mean")


def bucket(root: Path) -> None:
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = make_model(root / "model", **shape)
    adapters = {rank: make_adapter(model, root / f"r{rank}", r=rank) for rank in (16, 256)}
    (root / "s3").mkdir()

    def first_token(id: str, url: str = "") -> float:
        started = time.perf_counter()
        body = {"adapter_id": id, "prompt": "Hi", "max_new_tokens": 1}
        server.http.post(f"{url}/generate", json=body).raise_for_status()
        return 1000 * (time.perf_counter() - started)

    with redis_server(root) as redis, s3_server(root / "s3") as s3:
        flags = "--store", s3.url, "--adapter-memory", "256MiB", "--host-adapter-memory", "512MiB"
        with serve(model, *flags, env=s3.env) as server:
            server.add("warm-up", adapters[16])
            for rank, adapter in adapters.items():
                for number in range(SAMPLES):
                    server.add(f"r{rank}/{number}", variant(adapter, root / "variant", number + 1))
        with serve_fleet(model, 2, *flags, "--redis-url", redis.url, env=s3.env) as server:
            for url in "", *map(url_of, replicas_of(server)):
                first_token("warm-up", url)
            for rank, adapter in adapters.items():
                pairs = [[first_token(f"r{rank}/{number}") for _ in range(2)] for number in range(SAMPLES)]
                cold, warm = zip(*pairs, strict=True)
                size = (adapter / "adapter_model.safetensors").stat().st_size
                print(
                    f"{size / 1e6:.1f} MB: {statistics.median(cold):.0f} ms from the bucket "
                    f"({min(cold):.0f} to {max(cold):.0f}), then {statistics.median(warm):.0f} ms"
                )
            assert by_replica(server, "loramux_adapter_loads_total", tier="host").total() == 2 * SAMPLES + 2


def ingress(root: Path) -> None:
    http_side.write_model(root)
    command = [sys.executable, "-c", WITH_TOKEN_SOURCE, str(Path(__file__).with_name("token_source.py")), str(root)]
    with serve_fleet(root, 2, "--log-requests", "none", command=command, env={"LORAMUX_ADMIN_KEY": ""}) as server:
        process = psutil.Process(server.process.pid)
        for clients in 64, 256, 1024:
            print(f"{clients} streams: {http_side.measure(Client(server.url), process.pid, clients, 3 * clients)}")
        before = sum(process.cpu_times()[:2])
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda _: server.generate(input_ids=[300], max_new_tokens=1), range(2000)))
        print(f"one-token requests: {2000 / (sum(process.cpu_times()[:2]) - before):,.0f} a CPU second of the ingress")


if __name__ == "__main__":
    measure = {each.__name__: each for each in (routing, bucket, ingress)}.get(sys.argv[-1]) or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))
