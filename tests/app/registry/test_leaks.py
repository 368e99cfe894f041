"""An RL loop's day in small: load, use and unload, with failures and cancels among them."""

import asyncio
import gc
import random
import shutil
import sys
from contextlib import suppress

import psutil
import pytest

from loramux.app.common.errors import Problem
from tests.support.models.tiny import make_adapter
from tests.support.server.registry_rig import refused, sweep_all, tree, until

pytestmark = pytest.mark.anyio
WARM_UP, ROUNDS = 400, 10_000
WORKERS = 8


@pytest.mark.soak
async def test_many_rounds_leave_nothing_behind(rig, model_folder, tmp_path):
    small = make_adapter(model_folder, tmp_path / "small", r=1, target_modules=["k_proj"], layers_to_transform=[0])
    weights, rng = (small / "adapter_model.safetensors").read_bytes(), random.Random(0)

    async def work(registry, id, numbers):
        source = shutil.copytree(small, tmp_path / id, dirs_exist_ok=True)
        for number in numbers:
            with (source / "adapter_model.safetensors").open("r+b") as file:  # new content every round
                if rng.random() < 0.05:
                    file.truncate(len(weights) - 9)
                    with refused(422, "adapter_refused"):
                        await registry.put(id, str(source))
                file.write(weights[:-4] + number.to_bytes(2, "little") + weights[-2:])
            await registry.put(id, str(source), pinned=rng.random() < 0.02)
            chance = rng.random()
            if chance < 0.05:  # a request that is cancelled while its adapter loads
                loading = asyncio.create_task(registry.lease([(id, 0.5)]))
                await asyncio.sleep(rng.random() / 200)
                loading.cancel()
                await registry.delete(id)
                with suppress(asyncio.CancelledError, Problem):
                    (await loading).release()
                continue
            sequence, done = rig.submit(await registry.lease([(id, 1.0)]), tokens=200 if chance < 0.15 else 1)
            await registry.delete(id)
            if chance < 0.15:
                rig.engine.cancel(sequence)
            await done

    async def run(registry, numbers):
        await asyncio.gather(*(work(registry, f"w{n}", numbers[n::WORKERS]) for n in range(WORKERS)))
        await sweep_all(registry)
        engine, residents = rig.engine, registry.residents
        await until(lambda: not engine.on_device and not engine.load.adapter_bytes and not residents.host.entries)
        assert (engine.load.used_pages, engine.load.running, residents.host.extents.used) == (0, 0, 0)
        assert residents.by_id == {}
        gc.collect()
        me = psutil.Process()
        ours = {"loramux.app.engine", "loramux.app.registry.packer"}
        processes = [me, *(child for child in me.children() if ours & set(child.cmdline()))]
        assert len(processes) == 3
        if sys.platform == "linux":
            await until(lambda: not any(str(tmp_path) in area.path for p in processes for area in p.memory_maps()))
        return [(process, process.num_fds(), process.memory_info().rss) for process in processes]

    async with rig.registry(tmp_path / "store", sweep_after=1.0) as registry:
        before = await run(registry, range(WARM_UP))
        after = await run(registry, range(WARM_UP, WARM_UP + ROUNDS))
        for (_, _, memory), (_, _, later) in zip(before, after, strict=True):
            assert later - memory < 16 << 20
        # Other tests' idle connections may have closed, and the sweeper may have a folder open for a moment.
        await until(lambda: all(process.num_fds() <= descriptors for process, descriptors, _ in before))
        await until(lambda: not any((tmp_path / "store" / "pinned").iterdir()))  # the next poll removes old marks
    assert [path for path in tree(tmp_path / "store") if "/" in path and not path.startswith("ids/")] == []
