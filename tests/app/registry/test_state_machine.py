"""Seeded random histories of two replicas on one store, against a model of what users were told."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack
from copy import deepcopy

import pytest

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem
from loramux.app.registry.metadata import Edits
from loramux.app.registry.splits import Draws, choose_version
from loramux.app.registry.store import folder as folder_module
from loramux.app.registry.store.ids import encode_id
from loramux.app.registry.store.sweeper import sweep
from tests.support.server.registry_rig import stored_folders, sweep_all

pytestmark = pytest.mark.anyio
KEEP = 3
CHANGES = ["put"] * 4 + ["load", "load", "roll_back", "roll_back", "unload", "delete"] + ["tag"] * 4
DAMAGED = "store_damaged"


class Model:
    """One id: the content of each version that is kept, and the weights of each tag."""

    def __init__(self):
        self.last, self.kept, self.loaded, self.served, self.pinned = 0, {}, set(), False, False
        self.tags, self.moves = {}, 0

    @property
    def etag(self):
        return f"{self.last}.{self.moves}".removesuffix(".0")

    @property
    def tagged(self):
        return {version for weights in self.tags.values() for version in weights}

    def apply(self, action, value, if_match=None):
        """Returns the version that is then current, or an error's status."""
        if if_match and not (self.kept and if_match & {self.etag, self.etag if action == "tag" else str(self.last)}):
            return 412
        if not (self.served if action in ("pin", "unload", "tag") else self.kept or action in ("put", "load")):
            return 404
        if action in ("delete", "unload"):
            if action == "delete":
                self.kept, self.tags, self.moves = {}, {}, 0
            self.kept = {n: kept for n, kept in self.kept.items() if n not in self.loaded - self.tagged}
            self.served = self.pinned = False
            return None
        if action == "pin":
            self.pinned = value
            return self.last
        if action == "tag":
            name, weights = value
            if missing := sorted(set(weights or ()) - set(self.kept)):
                return 404 if missing[0] > self.last else 410
            self.moves += self.tags.get(name) != weights
            self.tags = {tag: target for tag, target in (self.tags | {name: weights}).items() if target}
            return self.last
        if action == "roll_back":
            if value not in self.kept:
                return 404 if value > self.last else 410
            value = self.kept[value]
        if not self.served or self.kept[self.last] != value:
            self.last, self.served, self.moves = self.last + 1, True, 0
            self.kept[self.last] = value
            self.kept = {n: kept for n, kept in self.kept.items() if n in {*list(self.kept)[-KEEP:], *self.tagged}}
            self.loaded.add(self.last)
        if action != "load":
            self.loaded.discard(self.last)
        return self.last


def draw(rng, model, actions, conditions=0.25):
    action, content = rng.choice(actions), rng.randrange(4)
    values = {"put": content, "load": content, "roll_back": max(1, model.last - rng.randint(-1, KEEP))}
    named = rng.choices([*model.kept, *model.kept, values["roll_back"]], k=rng.choice([0, 1, 1, 2]))
    values["tag"] = rng.choice(["prod", "next"]), dict.fromkeys(named, 1) or None
    etag = rng.choice([model.etag, model.etag, str(model.last), str(model.last - 1)])
    if_match = {etag} if rng.random() < conditions and action != "unload" else None
    return action, values.get(action, rng.random() < 0.5), if_match


async def run(registry, adapters, id, action, value, if_match):
    try:
        if action in ("put", "load"):
            return (await registry.put(id, str(adapters[value]), if_match=if_match, origin=action))[0].version
        if action == "roll_back":
            return (await registry.roll_back(id, value, if_match=if_match)).version
        if action == "tag":
            return (await registry.amend(id, if_match=if_match, edits=Edits(dict([value])))).version
        if action == "pin":
            return (await registry.amend(id, value, if_match)).version
        return await (registry.unload(id) if action == "unload" else registry.delete(id, if_match))
    except Problem as problem:
        return DAMAGED if problem.code == DAMAGED else status_of(problem)


@pytest.fixture
async def restart(rig, store):
    """Starts replica n, after stopping it if it runs."""
    stacks = [AsyncExitStack(), AsyncExitStack()]

    async def restart(n):
        await stacks[n].aclose()
        return await stacks[n].enter_async_context(rig.registry(store, keep_versions=KEEP))

    yield restart
    for stack in stacks:
        await stack.aclose()


@pytest.fixture(scope="module")
async def digests(rig, adapters, tmp_path_factory):
    async with rig.registry(tmp_path_factory.mktemp("digests")) as registry:
        return [(await registry.put("a", str(folder)))[0].digest for folder in adapters[:4]]


@pytest.mark.parametrize("seed", range(2))
async def test_every_history_is_one_that_a_single_writer_could_have_made(digests, restart, store, adapters, seed):
    rng, models = random.Random(seed), {"a": Model(), "a/1": Model()}

    async def seen(registry, id):
        try:
            detail = await registry.describe(id)
        except Problem as problem:
            assert status_of(problem) == 404
            return [version for item in (await registry.page()).unloaded if item.id == id for version in item.versions]
        tags = {tag: {target: 1} if isinstance(target, int) else target for tag, target in detail.tags.items()}
        return {version.version: version.digest for version in detail.versions}, detail.pinned, tags, detail.etag

    def expected(model):
        kept = {version: digests[content] for version, content in model.kept.items()}
        return (kept, model.pinned, model.tags, model.etag) if model.served else list(kept)

    replicas, spared = [await restart(0), await restart(1)], 0
    for _ in range(25 if "://" in store else 150):
        id, n, chance = rng.choice(list(models)), rng.randrange(2), rng.random()
        if chance < 0.1:
            replicas[n] = await restart(n)
        elif chance < 0.2:
            await sweep(replicas[n].store, grace=-1)
        elif chance < 0.5:
            calls = [draw(rng, models[id], ["put", "tag"] * 4 + ["delete", "unload", "pin"], 0.5) for _ in replicas]
            results = await asyncio.gather(*(run(replicas[k], adapters, id, *calls[k]) for k in (0, 1)))
            state, fits = await seen(replicas[n], id), []
            for order in (0, 1), (1, 0):
                model = deepcopy(models[id])
                if all(model.apply(*calls[k]) == results[k] for k in order) and expected(model) == state:
                    fits.append(model)
            assert fits, (calls, results, state)
            models[id] = fits[0]
        else:
            call = draw(rng, models[id], [*CHANGES, "pin"])
            assert await run(replicas[n], adapters, id, *call) == models[id].apply(*call), call
        assert await seen(replicas[1 - n], id) == expected(models[id])
        spared += len(models[id].kept) > KEEP
        for tag, weights in models[id].tags.items() if models[id].served else ():
            lease = await replicas[n].lease([(f"{id}@{tag}", 1.0)], draws=Draws("user"))
            lease.release()
            assert lease.adapter.key == digests[models[id].kept[choose_version(id, weights, "user")]]
    assert spared or "://" in store, "a tag kept a version that would have been retired"

    await sweep_all(replicas[0])
    fresh = await restart(0)
    assert len(await stored_folders(fresh)) == sum(len(model.kept) for model in models.values())
    assert len(await fresh.store.objects.names("pinned")) == sum(model.pinned for model in models.values())
    for id, model in models.items():
        for version, content in model.kept.items() if model.served else ():
            assert (await fresh.lease([(f"{id}@{version}", 1.0)])).adapter.key == digests[content]


async def harm(objects, id, rng):
    """Flips a bit of one of the id's files or entries, or removes it. Of a log's end, one trace is always left."""
    log = f"ids/{encode_id(id)}"
    names = await objects.names(log)
    entries = sorted((name for name in names if name.isdigit()), key=int)
    ends = {name.removeprefix("last.") for name in names if not name.isdigit()}
    folders = sorted(name for name in await objects.names("files") if name.startswith(f"{encode_id(id)}."))
    keys = [f"{log}/{name}" for name in entries[-4:]]
    keys += [
        f"files/{name}/adapter_{file}" for name in folders[-KEEP:] for file in ("config.json", "model.safetensors")
    ]
    keys += [f"{log}/last.{end}" for end in ends & set(entries)]
    if not keys or (data := await objects.read(key := rng.choice(keys))) is None:
        return
    if data and (rng.random() < 0.5 or not ends):
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(7)
        await objects.replace(key, bytes(flipped))
    else:
        await objects.remove(key)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(2))
async def test_no_damage_gives_a_wrong_reply(rig, restart, store, adapters, scores, seed, monkeypatch):
    """Each reply is the model's, or says that an id which was harmed is damaged. The ids have content in common."""
    monkeypatch.setattr(folder_module, "BLOCK", 1 << 12 if seed else 1 << 22)  # so the weights count as large, or not
    rng, models, harmed, tally = random.Random(seed), {"a": Model(), "b": Model(), "whole": Model()}, set(), Counter()
    replicas = [await restart(0), await restart(1)]

    async def ask(registry, reference):
        for replica in replicas:  # they share one arena, and this way each reply comes from the store
            for copy in list(replica.residents.host.entries.values()):
                replica.residents.host.discard(copy)
        try:
            return await rig.score(registry, reference)
        except Problem as problem:
            return DAMAGED if problem.code == DAMAGED else status_of(problem)

    for _ in range(50 if "://" in store else 300):
        id, n, chance = rng.choice(["a", "a", "b", "whole"]), rng.randrange(2), rng.random()
        model, registry = models[id], replicas[n]
        if chance < 0.08:
            replicas[n] = await restart(n)
        elif chance < 0.14:
            await sweep(registry.store, grace=-1)
        elif chance < 0.34 and id != "whole":
            await harm(registry.store.objects, id, rng)
            harmed.add(id)
        elif chance < 0.65:
            call = draw(rng, model, CHANGES, conditions=0)
            result = await run(registry, adapters, id, *call)
            if call[0] == "delete" and result is None and id in harmed:  # past a lost entry, it may skip versions
                model.apply(*call)
                assert model.last <= registry.store.last_seen(id).version
                model.last = registry.store.last_seen(id).version
            elif result != DAMAGED or id not in harmed:
                assert result == model.apply(*call), call
                if call[0] in ("put", "load"):
                    assert await ask(replicas[1 - n], id) in (scores[call[1]], *[DAMAGED] * await is_torn(registry, id))
        else:
            version = rng.choice([model.last, model.last, *model.kept])
            tags = [f"{id}@{tag}" for tag, weights in model.tags.items() if list(weights) == [version]]
            reply = await ask(registry, tags[0] if tags else id if version == model.last else f"{id}@{version}")
            if reply != DAMAGED or id not in harmed:
                assert reply == (scores[model.kept[version]] if model.served else 404)
            tally[reply if reply in (DAMAGED, 404) else "right"] += 1
    assert "://" in store or min(tally[DAMAGED], tally["right"]) >= 5, tally


async def is_torn(registry, id):
    """Whether the last entry is damaged, which a replica that has read it already does not notice."""
    return await registry.store.readable(id, [registry.store.last_seen(id).number]) is None
