"""The fleet's map in a real Redis, and what replicas learn of each other through the store."""

import asyncio

import pytest
import redis

from loramux.app.registry.cache import residency
from tests.support.server.registry_rig import until
from tests.support.server.services import redis_server

pytestmark = pytest.mark.anyio


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(residency, "HEARTBEAT", 0.05)
    monkeypatch.setattr(residency, "LEASE", 1.0)
    with redis_server(tmp_path) as service:
        yield service


def shows(viewer, holder, *places):
    async def check():
        found = (await viewer.describe("a")).residency
        return [(at.version, at.tier) for at in found if at.replica == holder.replica] == list(places)

    return until(check)


async def test_residency_follows_the_tiers_and_rebuilds_itself(rig, service, adapters, tmp_path):
    store, url = tmp_path / "store", service.url
    async with rig.registry(store, redis_url=url, port=1) as viewer, rig.registry(store, redis_url=url) as holder:
        await holder.put("a", str(adapters[0]))
        await shows(viewer, holder, (1, "host"))
        with redis.Redis.from_url(url) as client:
            client.save()
            await holder.put("a", str(adapters[1]))
            await rig.score(holder, "a")
            await shows(viewer, holder, (1, "host"), (2, "device"))
            client.flushall()
        await shows(viewer, holder, (1, "host"), (2, "device"))
        service.stop()
        assert "Redis is unreachable" in (await viewer.describe("a")).warnings[-1]
        service.start()  # from the old snapshot
        await shows(viewer, holder, (1, "host"), (2, "device"))
        async with rig.registry(tmp_path / "other fleet", redis_url=url, port=3) as stranger:
            await stranger.put("a", str(adapters[0]))
            assert [at.replica for at in (await stranger.describe("a")).residency] == [stranger.replica]
        await holder._tasks.close()  # it stops renewing its lease, as when it is killed
        await shows(viewer, holder)


async def test_publishing_ends_at_whichever_moment_it_is_cancelled(rig, service, tmp_path):
    async with rig.registry(tmp_path / "store", redis_url=service.url) as registry:
        await registry._tasks.close()
        for turns in range(60):
            running = asyncio.create_task(registry.residency.run())
            for _ in range(turns):
                await asyncio.sleep(0)
            running.cancel()
            assert (await asyncio.wait([running], timeout=10))[0], turns  # the limit only ends a hang


async def test_a_hanging_redis_holds_up_nothing(rig, service, adapters, scores, tmp_path, monkeypatch):
    monkeypatch.setattr(residency, "TIMEOUT", 3600)  # so anything that waited for Redis would hang
    with service.frozen():
        async with asyncio.timeout(60), rig.registry(tmp_path / "store", redis_url=service.url) as registry:
            await registry.put("a", str(adapters[0]))
            assert await rig.score(registry, "a") == scores[0]
            detail = await registry.describe("a")
            assert [at.tier for at in detail.residency] == ["device"] and "Redis" in detail.warnings[-1]
            await registry.delete("a")


async def test_an_idle_replica_follows_pins_and_deletes(rig, adapters, tmp_path):
    async with rig.registry(tmp_path) as writer, rig.registry(tmp_path, sweep_after=0.5) as idle:
        await writer.put("a", str(adapters[0]), pinned=True)
        await until(lambda: idle.residents.tiers("a") == [(1, "device")])
        await writer.put("b", str(adapters[1]))
        (await idle.lease([("b", 1.0)])).release()
        await writer.delete("a")
        await writer.delete("b")
        await until(lambda: idle.residents.host.extents.used == 0)
