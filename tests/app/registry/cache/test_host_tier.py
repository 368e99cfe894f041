"""The host tier's bookkeeping, with loads that the test paces, and then with the real packer and engine."""

import asyncio
import random
from contextlib import nullcontext, suppress

import pytest

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem
from loramux.app.registry.cache import host_tier
from loramux.app.registry.cache.host_tier import HostTier
from loramux.lora.memory.extents import ALIGNMENT, aligned
from tests.support.models.tiny import make_adapter
from tests.support.server.registry_rig import refused, until

pytestmark = pytest.mark.anyio


class Tier(HostTier):
    """An arena of cells. A key names its size, as in "a3", and packing writes the key into its cells."""

    def __init__(self, cells, max_wait=60):
        super().__init__(cells * ALIGNMENT, self, max_wait, lambda size: None, lambda copy: None)
        self.cells, self.packed = [None] * cells, []

    async def measure(self, key):
        await asyncio.sleep(0)
        return int(key[1:]) * ALIGNMENT

    async def pack(self, key, offset, size):
        self.packed.append(key)
        for cell in range(offset // ALIGNMENT, (offset + size) // ALIGNMENT):
            await asyncio.sleep(0)
            self.cells[cell] = key
        if key[0] == "x":
            raise Problem("adapter_refused", key)

    def get(self, key):
        return self.hold(key, lambda: nullcontext(key))

    async def touch(self, *keys):
        for key in keys:
            self.release(await self.get(key))

    def intact(self, copy):
        return set(self.cells[copy.offset // ALIGNMENT : (copy.offset + copy.size) // ALIGNMENT]) == {copy.key}


async def test_the_least_recently_used_goes_first_and_a_burst_packs_once():
    tier = Tier(3)
    for copy in await asyncio.gather(*(tier.get("a1") for _ in range(20))):
        tier.release(copy)
    await tier.touch("b1", "c1", "a1", "d1")
    assert (tier.packed, set(tier.entries)) == (["a1", "b1", "c1", "d1"], {"a1", "c1", "d1"})


async def test_a_large_adapter_does_not_empty_a_scattered_arena():
    tier, keys = Tier(20), [f"{letter}1" for letter in "abcdefghijklmnopqrst"]
    await tier.touch(*keys, *keys[::2], *keys[1::2], "z4")
    assert len(tier.entries) >= 20 - 2 * 4


async def test_a_wait_is_bounded_and_names_the_flag():
    tier = Tier(2, max_wait=0.05)
    held = await tier.get("a2")
    with refused(429, "host_memory_busy", "--host-adapter-memory"):
        await tier.get("b1")
    held.pins = 1
    with refused(503, "host_memory_pinned", "--host-adapter-memory"):
        await tier.get("b1")
    assert tier.intact(held) and list(tier.entries) == ["a2"]


async def test_adapters_that_are_never_idle_cannot_keep_a_large_one_out(monkeypatch):
    monkeypatch.setattr(host_tier, "PATIENCE", 0.01)
    tier, served = Tier(4), []

    async def request(key):
        copy = await tier.get(key)
        await asyncio.sleep(0.05)
        tier.release(copy)
        served.append(key)

    async with asyncio.TaskGroup() as group:
        for turn in range(10_000):
            for key in "a1", "b1", "c2":
                group.create_task(request(key))
            if turn == 5:
                group.create_task(request("z3"))
            if "z3" in served:
                break
            await asyncio.sleep(0.002)
    assert served.index("z3") < len(served) - 1, "it was served while the others still came"


@pytest.mark.parametrize("seed", range(5))
async def test_random_loads_failures_and_cancels_harm_no_held_copy_and_leak_nothing(seed, monkeypatch):
    monkeypatch.setattr(host_tier, "PATIENCE", 0.001)
    rng, tier = random.Random(seed), Tier(12)
    keys = [f"{letter}{rng.choice([1, 1, 2, 3, 7, 12])}" for letter in "abcdefghijx"]

    async def pause():
        for _ in range(rng.randrange(25)):
            await asyncio.sleep(0)

    async def request(key):
        with suppress(Problem) if key[0] == "x" else nullcontext():
            if rng.random() < 0.8:
                copy = await tier.get(key)
            elif not (copy := await tier.hold_if_room(key, lambda: nullcontext(key), int(key[1:]) * ALIGNMENT)):
                return
            try:
                if rng.random() < 0.1:
                    tier.discard(copy)
                await pause()
                assert tier.intact(copy)
            finally:
                tier.release(copy)

    async with asyncio.timeout(60), asyncio.TaskGroup() as group:
        tasks = []
        for _ in range(600):
            tasks.append(group.create_task(request(rng.choice(keys))))
            await pause()
            if rng.random() < 0.3:
                rng.choice(tasks[-10:]).cancel()
    await until(lambda: not tier.tasks._running)
    for copy in list(tier.entries.values()):
        assert tier.intact(copy)
        tier.discard(copy)
    assert (tier.extents.used, tier.entries) == (0, {})


async def test_evicted_adapters_come_back_from_the_store(rig, store, adapters, scores):
    size = aligned((await rig.packer.inspect(adapters[0])).bytes)
    async with rig.registry(store, host=2 * size) as registry:
        for n, folder in enumerate(adapters):
            await registry.put(f"a{n}", str(folder))
            assert registry.residents.tiers(f"a{n}") == [(1, "host")], "a PUT leaves it packed"
        assert registry.residents.tiers("a0") == []
        assert await asyncio.gather(*(rig.score(registry, f"a{n % 8}") for n in range(24))) == scores * 3
        leases = [await registry.lease([(id, 1.0)]) for id in ("a0", "a1")]
        await registry.put("full", str(adapters[7]))
        assert registry.residents.tiers("full") == []
        assert [await rig.submit(lease)[1] for lease in leases] == [[scores[0]], [scores[1]]]


async def test_ids_with_one_content_share_a_copy_and_mixes_add_up(rig, adapters, scores, tmp_path):
    async with rig.registry(tmp_path) as registry:
        for id, n in ("a", 0), ("same", 0), ("b", 4):
            await registry.put(id, str(adapters[n]))
        assert len(registry.residents.host.entries) == 2
        await registry.delete("same")
        assert registry.residents.tiers("a") == [(1, "host")]
        assert await rig.score(registry, ("a", 1.25)) == scores[2]
        assert await rig.score(registry, ("a", 0.5), ("b", 0.5)) == scores[2]
        assert await rig.score(registry, ("b", 0.5), ("a", 0.5)) == scores[2]
        assert len(registry.residents.host.entries) == 4
        await registry.delete("a")
        assert len(registry.residents.host.entries) == 1


async def test_an_adapter_that_can_never_fit_is_refused_with_the_flag(rig, model_folder, tmp_path):
    large = str(make_adapter(model_folder, tmp_path / "large", r=128))
    for host, flag in (1 << 19, "Raise --host-adapter-memory"), (4 << 20, "Raise --adapter-memory"):
        async with rig.registry(tmp_path / "store", host=host) as registry:
            with refused(422, "adapter_exceeds_memory", flag):
                await registry.put("a", large)
            assert (await registry.page()).adapters == []


async def test_pins_hold_through_swaps_pressure_and_a_restart(rig, store, adapters, scores):
    size = aligned((await rig.packer.inspect(adapters[0])).bytes)
    async with rig.registry(store, host=2 * size) as registry:
        await registry.put("pinned", str(adapters[0]), pinned=True)
        assert (await registry.put("pinned", str(adapters[1])))[0].pinned
        for n in 2, 3, 4:
            await registry.put(f"a{n}", str(adapters[n]))
        assert registry.residents.tiers("pinned") == [(2, "device")]
        assert (await registry.amend("a2", pinned=True)).version == 1
        with refused(409, "no_room_to_pin", "--host-adapter-memory"):
            await registry.put("a3", str(adapters[5]), pinned=True)
        detail = await registry.describe("a3")
        assert (detail.version, detail.pinned) == (1, False)
        assert (await registry.put("a2", str(adapters[6])))[0].pinned, "a swap needs room for one version only"
        await registry.amend("a2", pinned=False)
    await until(lambda: not rig.engine.on_device)
    async with rig.registry(store) as registry:
        assert list(registry.residents.by_id) == ["pinned"]
        assert registry.residents.tiers("pinned") == [(2, "device")]
        assert [await rig.score(registry, ref) for ref in ("pinned", "a2@1", "a2@2")] == [scores[n] for n in (1, 2, 6)]
        await registry.delete("pinned")
        await registry.delete("a2")
        await until(lambda: not rig.engine.on_device)


async def test_a_pin_that_the_device_refuses_changes_nothing(rig, model_folder, tmp_path):
    halves = [str(make_adapter(model_folder, tmp_path / str(n), seed=n, r=64)) for n in range(2)]
    async with rig.registry(tmp_path / "store") as registry:
        await registry.put("a", halves[0], pinned=True)
        with pytest.raises(Problem, match="--adapter-memory") as caught:
            await registry.put("b", halves[1], pinned=True)
        assert status_of(caught.value) == 409
        assert [record.id for record in (await registry.page()).adapters] == ["a"]
        assert len(registry.residents.host.entries) == 1


async def test_a_load_that_outlives_its_request_is_still_freed_by_a_delete(rig, adapters, tmp_path):
    async with rig.registry(tmp_path) as registry:
        await registry.put("a", str(adapters[0]))
        host = registry.residents.host

        async def cancel_and_pack(*job):
            request.cancel()
            await rig.packer.pack(*job)

        host._packer.pack = cancel_and_pack
        request = asyncio.create_task(registry.lease([("a", 0.5)]))
        await until(lambda: request.cancelled() and not host.tasks._running)
        assert len(host.entries) == 2
        await registry.delete("a")
        assert host.entries == {}
