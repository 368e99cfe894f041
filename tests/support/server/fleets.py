"""A real `loramux serve --replicas N`, on a Ray that stays on this machine, and traffic for it."""

import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.server.registry_rig import variant
from tests.support.server.serving import scrape, serve

ADAPTERS = 96
HOLDS_A_THIRD = str(32 * 76 * 1024)  # of that many from tests.support.models.tiny.make_adapter


@contextmanager
def confined():
    """The server sets these itself. A test must not depend on that to keep Ray from the network."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_ADDRESS": "",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }


@contextmanager
def serve_fleet(model, replicas, *flags, env=None, **options):
    with confined() as safe, serve(model, "--replicas", replicas, *flags, env=safe | (env or {}), **options) as server:
        yield server


def replicas_of(server):
    """Their names, which are host:port:pid."""
    return server.http.get("/status").json()["replica"].split(",")


def url_of(replica):
    return f"http://127.0.0.1:{replica.split(':')[1]}"


def process_of(replica):
    return psutil.Process(int(replica.split(":")[2]))


def engine_of(replica):
    return next(child for child in process_of(replica).children() if "loramux.app.engine" in child.cmdline())


def by_replica(server, metric, **labels):
    total = scrape(server)
    return Counter({name: total(metric, replica=name, **labels) for name in replicas_of(server)})


def register_many(server, adapter, folder):
    ids = [f"many/{number}" for number in range(ADAPTERS)]
    for number, id in enumerate(ids):
        server.add(id, variant(adapter, folder / id, number + 1))
    return ids


def zipf(ids, count, seed=0):
    rng = random.Random(seed)
    return rng.choices(rng.sample(ids, len(ids)), [1 / rank for rank in range(1, len(ids) + 1)], k=count)


def drive(server, traffic, round_robin=False, clients=12):
    """Returns the loads from the store, and the busiest replica's requests over the mean."""
    urls = [url_of(name) for name in replicas_of(server)] if round_robin else [server.url]

    def ask(number):
        body = {"adapter_id": traffic[number], "prompt": "Hi", "max_new_tokens": 1}
        server.http.post(f"{urls[number % len(urls)]}/generate", json=body).raise_for_status()

    def counts():
        loads = by_replica(server, "loramux_adapter_loads_total", tier="host")
        return loads, by_replica(server, "loramux_generated_tokens_total")

    before = counts()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(len(traffic))))
    loads, served = (now - then for now, then in zip(counts(), before, strict=True))
    assert served.total() == len(traffic)
    return int(loads.total()), max(served.values()) * len(before[1]) / len(traffic)
