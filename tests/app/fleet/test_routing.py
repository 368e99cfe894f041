"""The parts of a fleet that need no Ray."""

import asyncio
import os
import subprocess
import sys
from collections import Counter, OrderedDict
from unittest.mock import patch

import pytest
from redis import Redis

from loramux.app.common.startup import CannotStart
from loramux.app.fleet import holders as holders_module
from loramux.app.fleet.holders import ResidencyLookup
from loramux.app.fleet.launch import check_fleet, confine
from loramux.app.fleet.placement import place
from loramux.app.fleet.policy import RoutingPolicy
from loramux.app.registry.cache.residency import replica_key
from tests.support.server.fleets import zipf
from tests.support.server.registry_rig import until
from tests.support.server.services import redis_server

IDS = [f"adapter-{number}" for number in range(96)]
IDLE = {"a": 0, "b": 0, "c": 0}


def simulate(traffic, names, how):
    """Replicas that each keep the 32 adapters used last. Returns the loads, and the busiest over the mean."""
    policy, held, served, loads = RoutingPolicy(), {name: OrderedDict() for name in names}, Counter(), 0
    for number, id in enumerate(traffic):
        holders = {name: "device" for name in names if id in held[name] and how == "residency"}
        name = names[number % 3] if how == "round-robin" else policy.order(id, dict.fromkeys(names, 0), holders)[0]
        policy.count(name, 3)
        served[name] += 1
        loads += not held[name].pop(id, False)
        held[name][id] = True
        if len(held[name]) > 32:
            held[name].popitem(last=False)
    return loads, max(served.values()) * 3 / len(traffic)


@pytest.mark.parametrize("how", ["residency", "hash"])
def test_zipf_traffic_makes_a_third_of_the_loads_and_stays_even(how):
    for seed in range(10):
        traffic, names = zipf(IDS, 3000, seed), [f"host:{seed}:{pid}" for pid in range(3)]
        loads, busiest = simulate(traffic, names, how)
        assert 3 * loads <= simulate(traffic, names, "round-robin")[0] and busiest <= 1.5, seed


def test_the_device_comes_before_the_host_and_that_before_the_hash():
    for id in IDS:
        assert RoutingPolicy().order(id, IDLE, {"c": "device", "a": "host"}) == ["c", "a", "b"]


def test_a_replica_that_leaves_moves_only_its_own_adapters():
    homes = Counter()
    for id in IDS:
        order = RoutingPolicy().order(id, IDLE, {})
        homes[order[0]] += 1
        assert RoutingPolicy().order(id, {"c": 0, "a": 0}, {}) == [name for name in order if name != "b"]
    assert min(homes.values()) >= 20


def test_open_requests_spill_only_past_the_bound():
    assert RoutingPolicy().order("x", IDLE | {"a": 8}, {"a": "device"})[0] == "a"
    assert RoutingPolicy().order("x", IDLE | {"a": 20}, {"a": "device", "c": "host"}) == ["c", "b", "a"]
    assert RoutingPolicy().order("x", {"a": 220, "b": 200, "c": 180}, {"a": "device"})[0] == "a"
    assert RoutingPolicy().order(None, {"a": 2, "b": 1, "c": 3}, {}) == ["b", "a", "c"]


def test_one_hot_adapter_spreads_over_all():
    loads, busiest = simulate(["hot"] * 3000, list(IDLE), "residency")
    assert loads == 3 and busiest < 1.05


def test_replicas_divide_devices_and_machines():
    assert place(3, "cpu", [0], 1) == (0, 3, 3)
    assert place(5, "cpu", [0, 0], 1) == (0, 3, 3)
    assert place(2, "cuda", [8], 1) == (1, 1, 2)
    assert place(3, "cuda", [1], 1) == (0.3333, 3, 3)
    assert place(9, "cuda", [0, 4, 4], 1) == (0.5, 2, 8)
    assert place(3, "cuda", [8, 6], 4) == (4, 1, 2)
    with pytest.raises(CannotStart, match="room for 3 replicas of 4 GPUs"):
        place(4, "cuda", [8, 6, 2], 4)
    with pytest.raises(CannotStart, match="no GPU"):
        place(2, "cuda", [0], 1)


def test_holders_come_from_redis_and_are_none_while_it_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr(holders_module, "FRESH", 0)

    async def main(redis):
        with Redis.from_url(redis.url) as client:
            client.hset(replica_key("uid", "a"), "x", '[[1,"host"],[2,"device"]]')
            client.hset(replica_key("uid", "b"), "x", '[[2,"host"]]')
            client.hset(replica_key("another store", "c"), "x", '[[1,"device"]]')
        holders = ResidencyLookup(redis.url)

        async def known():
            return await holders.of("x", "uid", list(IDLE)) == {"a": "device", "b": "host"}

        await until(known)
        with redis.frozen():
            assert await holders.of("x", "uid", list(IDLE)) == {}
        await until(known)

    with redis_server(tmp_path) as redis:
        asyncio.run(main(redis))


def test_our_own_ray_is_kept_to_this_machine(tmp_path):
    with patch.dict(os.environ, {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}):
        options = confine(tmp_path)
        assert (os.environ["HOME"], os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]) == (str(tmp_path), "0")
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}"
    assert (options["address"], options["_node_ip_address"]) == ("local", "127.0.0.1")


def test_a_cluster_needs_a_device_and_a_store(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert check_fleet("cuda", "s3://bucket")
    for device, store in ("auto", "s3://bucket"), ("cuda", None):
        with pytest.raises(CannotStart, match="Name --device, and a --store"):
            check_fleet(device, store)


@pytest.mark.soak
def test_without_ray_one_replica_imports_and_more_are_refused():
    script = (
        "import sys; sys.modules['ray'] = None; from loramux.app.common.startup import keep_torch_out;"
        "keep_torch_out(); import loramux.app.server.lifecycle; from loramux.app.cli.main import app;"
        "app(['serve', '.', '--replicas', '2', '--port', '0'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "--replicas needs the `fleet` extra" in result.stderr, result.stderr
