"""Seeded random histories of two replicas on one store, against a model of what users were told."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from loramux.app.errors import Problem
from loramux.app.registry.sweeper import sweep
from tests.app.registry.rig import stored_folders, sweep_all

pytestmark = pytest.mark.anyio
KEEP = 3


class Model:
    """One id: the content of each version that is kept."""

    def __init__(self):
        self.last, self.kept, self.pinned = 0, {}, False

    def apply(self, action, value, if_match):
        """Returns the version that is then current, or an error's status."""
        if if_match and not (self.kept and str(self.last) in if_match):
            return 412
        if action != "put" and not self.kept:
            return 404
        if action == "delete":
            self.kept, self.pinned = {}, False
            return None
        if action == "pin":
            self.pinned = value
            return self.last
        if action == "roll_back":
            if value not in self.kept:
                return 404 if value > self.last else 410
            value = self.kept[value]
        if self.kept.get(self.last) != value:
            self.last += 1
            self.kept = {n: kept for n, kept in self.kept.items() if n > self.last - KEEP} | {self.last: value}
        return self.last

    def copy(self):
        other = Model()
        other.last, other.kept, other.pinned = self.last, dict(self.kept), self.pinned
        return other


@pytest.mark.parametrize("seed", range(2))
async def test_every_history_is_one_that_a_single_writer_could_have_made(rig, store, adapters, seed):
    rng, models, digests = random.Random(seed), {"a": Model(), "a/1": Model()}, {}
    stacks = [AsyncExitStack(), AsyncExitStack()]

    async def restart(n):
        await stacks[n].aclose()
        return await stacks[n].enter_async_context(rig.registry(store, keep_versions=KEEP))

    def draw(model, actions):
        action = rng.choice(actions)
        values = {"put": rng.randrange(4), "roll_back": max(1, model.last - rng.randint(-1, KEEP))}
        if_match = {str(model.last - rng.randrange(2))} if rng.random() < 0.25 else None
        return action, values.get(action, rng.random() < 0.5), if_match

    async def run(registry, id, action, value, if_match):
        try:
            if action == "put":
                record, _ = await registry.put(id, str(adapters[value]), if_match=if_match)
                assert digests.setdefault(value, record.digest) == record.digest
            elif action == "roll_back":
                record = await registry.roll_back(id, value, if_match=if_match)
            elif action == "pin":
                record = await registry.set_pinned(id, value, if_match)
            else:
                return await registry.delete(id, if_match)
        except Problem as problem:
            return problem.status
        return record.version

    async def seen(registry, id):
        try:
            detail = await registry.describe(id)
        except Problem as problem:
            assert problem.status == 404
            return {}, False
        return {version.version: version.digest for version in detail.versions}, detail.pinned

    def expected(model):
        return {version: digests[content] for version, content in model.kept.items()}, model.pinned

    try:
        replicas = [await restart(0), await restart(1)]
        for _ in range(25 if "://" in store else 150):
            id, n, chance = rng.choice(list(models)), rng.randrange(2), rng.random()
            if chance < 0.1:
                replicas[n] = await restart(n)
            elif chance < 0.2:
                await sweep(replicas[n].store, grace=-1)
            elif chance < 0.5:
                calls = [draw(models[id], ["put"] * 4 + ["delete", "pin"]) for _ in replicas]
                results = await asyncio.gather(*(run(r, id, *call) for r, call in zip(replicas, calls, strict=True)))
                state, fits = await seen(replicas[n], id), []
                for order in (0, 1), (1, 0):
                    model = models[id].copy()
                    if all(model.apply(*calls[k]) == results[k] for k in order) and expected(model) == state:
                        fits.append(model)
                assert fits, (calls, results, state)
                models[id] = fits[0]
            else:
                call = draw(models[id], ["put"] * 4 + ["roll_back", "roll_back", "delete", "pin"])
                assert await run(replicas[n], id, *call) == models[id].apply(*call), call
            assert await seen(replicas[1 - n], id) == expected(models[id])

        await sweep_all(replicas[0])
        fresh = await restart(0)
        assert len(await stored_folders(fresh)) == sum(len(model.kept) for model in models.values())
        assert len(await fresh.store.objects.names("pinned")) == sum(model.pinned for model in models.values())
        for id, model in models.items():
            for version, content in model.kept.items():
                assert (await fresh.lease([(f"{id}@{version}", 1.0)])).adapter.key == digests[content]
    finally:
        for stack in stacks:
            await stack.aclose()
