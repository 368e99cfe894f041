"""Which requests share a memory of --speculate, and when the engine is told to forget one."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from loramux.app.common.messages import MEMORY_BYTES
from loramux.app.registry.cache import reply_memories
from tests.support.server.registry_rig import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def replica(rig, tmp_path):
    @asynccontextmanager
    async def replica(**settings):
        settings |= {"engine": replace(rig.settings, speculate=4), "speculate_memory": 6 * MEMORY_BYTES}
        async with rig.registry(tmp_path / "store", **settings) as registry:
            registry.memories.divide_among({"acme", "globex"})
            yield registry
            registry.memories.divide_among({"nobody"})
            assert registry.memories.by_id == {}

    return replica


async def number(registry, *references, tenant="acme", salt=""):
    lease = await registry.lease([(reference, 1.0) for reference in references]) if references else None
    if lease:
        lease.release()
    return await registry.memories.open(tenant, salt, lease.versions if lease else [], 100)


async def test_there_are_none_without_the_flag_or_a_budget(rig, tmp_path):
    for settings in {}, {"engine": replace(rig.settings, speculate=4), "speculate_memory": 0}:
        async with rig.registry(tmp_path / "store", **settings) as registry:
            assert registry.memories is None


async def test_a_tenant_can_push_out_only_its_own_least_recently_used(replica):
    async with replica() as registry:
        first = [await number(registry, salt=salt) for salt in "abc"]
        others = [await number(registry, tenant="globex", salt=salt) for salt in "abcdefghij"]
        assert [await number(registry, salt=salt) for salt in "cba"] == first[::-1]
        assert len({*first, *others, await number(registry, salt="d")}) == 14
        assert [await number(registry, salt=salt) in first for salt in "abc"] == [True, True, False]
        registry.memories.divide_among({"globex"})
        assert await number(registry) is None
        assert await number(registry, tenant="globex", salt="j") == others[-1]


async def test_a_mix_goes_with_any_of_its_ids_and_a_late_request_opens_none(replica, adapters):
    async with replica() as registry:
        for id, folder in zip("ab", adapters, strict=False):
            await registry.put(id, str(folder))
        own, mix = await number(registry, "a"), await number(registry, "a", "b")
        assert own != mix == await number(registry, "b", "a")
        assert await registry.memories.open("acme", "", [("a", 1)], 103) not in (own, mix)
        await registry.delete("b")
        assert await registry.memories.open("acme", "", [("b", 1)], 100) is None
        await registry.put("b", str(adapters[1]))
        assert await registry.memories.open("acme", "", [("b", 1)], 100) is None
        assert await number(registry, "a") == own and await number(registry, "a", "b") != mix


@pytest.mark.parametrize("removal", ["delete", "unload"])
async def test_another_replicas_versions_keep_it_and_its_removals_do_not(replica, rig, tmp_path, adapters, removal):
    async with rig.registry(tmp_path / "store", keep_versions=1) as other, replica() as registry:
        await other.put("a", str(adapters[0]))
        first = await number(registry, "a")
        for folder in adapters[1:4]:
            await other.put("a", str(folder))
        assert await number(registry, "a") == first
        await getattr(other, removal)("a")
        await other.put("a", str(adapters[3]))
        assert await number(registry, "a") not in (first, None)


async def test_it_goes_if_too_much_was_missed_to_tell(replica, rig, tmp_path, adapters, monkeypatch):
    monkeypatch.setattr(reply_memories, "MOST_SKIPPED", 1)
    async with rig.registry(tmp_path / "store") as other, replica() as registry:
        await other.put("a", str(adapters[0]))
        first = await number(registry, "a")
        for folder in adapters[1:4]:
            await other.put("a", str(folder))
        assert await number(registry, "a") not in (first, None)


async def test_an_idle_replica_forgets_an_adapter_whose_weights_it_no_longer_holds(replica, rig, tmp_path, adapters):
    async with rig.registry(tmp_path / "store") as other:
        await other.put("a", str(adapters[0]))
        async with replica(sweep_after=0.2) as registry:
            await registry.store.head("a")
            await registry.memories.open("acme", "", [("a", 1)], 100)
            assert "a" in registry.memories.by_id and "a" not in registry.residents.by_id
            await other.delete("a")
            await until(lambda: "a" not in registry.memories.by_id)
