"""Versions, rollback, If-Match, delete and listing, in a folder and in a bucket."""

import asyncio
import hashlib
import os
import random
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem
from loramux.app.registry.store import folder as folder_module
from loramux.app.registry.store.base_identity import default_store, identify_base
from loramux.app.registry.store.hashes import BLOCK, describe_bytes
from loramux.app.registry.store.ids import decode_id, encode_id
from loramux.app.registry.store.staging import Staging
from loramux.app.registry.store.sweeper import sweep
from tests.support.models.tiny import make_model, make_tokenizer
from tests.support.server.registry_rig import refused, stored_folders, sweep_all, tree, variant

pytestmark = pytest.mark.anyio


async def test_versions_outlive_their_sources_and_a_restart(rig, store, adapters, scores, tmp_path):
    async with rig.registry(store, keep_versions=3) as registry:
        for n in range(4):
            record, created = await registry.put("acme/a", str(variant(adapters[0], tmp_path / "out", n)))
            assert (record.version, created, record.rank) == (n + 1, n == 0, 8)
            assert await rig.score(registry, "acme/a") == scores[n]
        assert await registry.put("acme/a", str(tmp_path / "out")) == (replace(record, unchanged=True), False)
    shutil.rmtree(tmp_path / "out")
    async with rig.registry(store, keep_versions=3) as registry:
        assert [await rig.score(registry, f"acme/a@{n}") for n in (2, 3, 4)] == scores[1:4]
        with refused(410, "version_retired", "2 to 4"):
            await registry.lease([("acme/a@1", 1.0)])
        with refused(404, "version_not_found"):
            await registry.lease([("acme/a@5", 1.0)])
        assert (await registry.roll_back("acme/a", 2)).version == 5
        assert (await registry.roll_back("acme/a", 5)).version == 5
        assert await rig.score(registry, "acme/a") == scores[1]
        await sweep(registry.store, grace=60)
        assert len(await stored_folders(registry)) == 5, "a replica may still be reading the retired ones"
        await sweep_all(registry)
        assert len(await stored_folders(registry)) == 3
        assert [version.version for version in (await registry.describe("acme/a")).versions] == [3, 4, 5]


async def test_delete_lets_running_requests_finish_and_frees_everything(rig, store, adapters, scores):
    async with rig.registry(store) as registry:
        await registry.put("a", str(adapters[1]))
        lease = await registry.lease([("a", 1.0)])
        await registry.delete("a")
        for call in registry.lease([("a", 1.0)]), registry.lease([("a@1", 1.0)]), registry.delete("a"):
            with refused(404, "adapter_not_found"):
                await call
        await sweep_all(registry)
        await registry.put("other", str(adapters[2]))
        assert await rig.submit(lease)[1] == [scores[1]]
        await registry.delete("other")
        await sweep_all(registry)
        assert (registry.residents.host.extents.used, await stored_folders(registry)) == (0, set())
        record, created = await registry.put("a", str(adapters[1]))
        assert (record.version, created) == (2, True)
        with refused(410, "version_retired"):
            await registry.roll_back("a", 1)


async def test_of_writers_that_name_one_version_exactly_one_wins(rig, store, adapters):
    async with rig.registry(store) as one, rig.registry(store) as two:
        with refused(412, "version_mismatch"):
            await one.put("a", str(adapters[0]), if_match={"*"})
        await one.put("a", str(adapters[0]))
        puts = [r.put("a", str(adapters[n + 1]), if_match={"1"}) for n, r in enumerate((one, two, one))]
        results = await asyncio.gather(*puts, return_exceptions=True)
        assert sorted(status_of(r) if isinstance(r, Problem) else r[0].version for r in results) == [2, 412, 412]
        with refused(412, "version_mismatch", "version 2"):
            await two.delete("a", if_match={"1"})
        await sweep_all(one)
        assert len(await stored_folders(one)) == 2


async def test_ids_never_collide_and_pages_come_in_order(rig, store, adapters):
    ids = ["a", "a/1", "a/1/1", "A", "a.", "a-b", "ab", "b:c", "z" * 128, "gone", "a/gone"]
    async with rig.registry(store) as registry:
        for n, id in enumerate(ids):
            assert (await registry.put(id, str(adapters[n % 2])))[1]
        for id in ids[-2:]:
            await registry.delete(id)
    async with rig.registry(store) as registry:
        for prefix, limit in ("", 1), ("", 9), ("a", 2), ("a/", 100), ("q", 5), ("é", 5):
            found, cursor = [], ""
            while cursor is not None:
                page = await registry.page(prefix, cursor, limit)
                assert len(page.adapters) == limit or page.next is None
                found, cursor = found + [record.id for record in page.adapters], page.next
            assert found == sorted(id for id in ids[:-2] if id.startswith(prefix))


def test_encoded_ids_sort_as_ids_do():
    rng = random.Random(0)
    ids = ["".join(rng.choices("aAz09._:-/", k=rng.randint(1, 12))) for _ in range(2000)]
    assert [decode_id(name) for name in sorted(map(encode_id, ids))] == sorted(ids)
    assert decode_id(".DS_Store") is None


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, 6 * BLOCK + 5])
async def test_a_files_hash_is_the_documented_one_however_it_arrives(size, tmp_path):
    data = random.Random(size).randbytes(size)
    (tmp_path / "source").write_bytes(data)

    async def chunks():
        rng, start = random.Random(0), 0
        while start < size:
            yield data[start : (start := start + rng.choice([1, 70_000, BLOCK, 2 * BLOCK + 3]))]

    staging = Staging(tmp_path / "staging")
    async with staging.stage() as staged:
        await staged.copy_path("copied", tmp_path / "source")
        await staged.write("streamed", chunks())
        assert (staged.path / "copied").read_bytes() == (staged.path / "streamed").read_bytes() == data
    staging.close()
    blocks = b"".join(hashlib.sha256(data[start : start + BLOCK]).digest() for start in range(0, size, BLOCK))
    assert {(file.size, file.hash) for file in staged.files.values()} == {(size, hashlib.sha256(blocks).hexdigest())}
    assert describe_bytes(data) == staged.files["copied"]
    assert tree(tmp_path / "staging") == []


async def test_only_files_that_matter_are_kept(rig, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "trained")
    shutil.copytree(adapters[1], folder / "checkpoint-10")
    (folder / "optimizer.pt").write_bytes(b"state")
    make_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()  # even the base's has a meaning: it overrides --chat-template
    async with rig.registry(tmp_path / "store") as registry:
        record, _ = await registry.put("a", str(adapters[0]))
        assert await registry.put("a", str(folder)) == (replace(record, unchanged=True), False)
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
        assert (await registry.put("a", str(folder)))[0].version == 2
    async with rig.registry(tmp_path / "store") as registry:
        assert (await registry.lease([("a@1", 1.0)])).text is None
        assert (await registry.lease([("a", 1.0)])).text.files["chat_template.jinja"] == b"{{ messages[0].content }}!"


async def test_a_damaged_version_is_named_and_can_be_replaced(rig, adapters, scores, tmp_path):
    async with rig.registry(tmp_path) as registry:
        await registry.put("a", str(adapters[1]))
    next(tmp_path.glob("files/*/adapter_model.safetensors")).write_bytes(b"cut short")
    async with rig.registry(tmp_path) as registry:
        with refused(503, "store_damaged", "files/"):
            await registry.lease([("a", 1.0)])
        await registry.delete("a")
        await registry.put("a", str(adapters[1]))
        assert await rig.score(registry, "a") == scores[1]


@pytest.mark.parametrize("seed", range(12))
async def test_a_damaged_log_harms_only_its_id_and_a_delete_clears_it(rig, adapters, scores, tmp_path, seed):
    rng = random.Random(seed)
    async with rig.registry(tmp_path, keep_versions=3) as registry:
        for id in "a", "c":
            await registry.put(id, str(adapters[0]))
        for n in range(rng.randint(1, 7)):
            version = (await registry.put("b", str(adapters[n])))[0].version
            await registry.amend("b", pinned=rng.random() < 0.3)
    *earlier, last = sorted((tmp_path / "ids" / encode_id("b")).glob("[0-9]*"), key=lambda path: int(path.name))
    for path in [last] * (lost := seed % 2) + rng.sample(earlier, rng.randint(0, len(earlier))):
        path.write_bytes(
            rng.choice([b"", path.read_bytes()[:-9], (tmp_path / "ids" / encode_id("a") / "1").read_bytes()])
        )

    async with rig.registry(tmp_path) as registry:
        first, rest = await registry.page(limit=2), await registry.page(cursor="b")
        listed = [record.id for record in first.adapters + rest.adapters]
        assert (listed, first.damaged, first.next) == (["a", "c"] if lost else ["a", "b", "c"], ["b"] * lost, "b")
        if lost:
            for attempt in (
                registry.lease([("b", 1.0)]),
                registry.put("b", str(adapters[7])),
                registry.delete("b", ["*"]),
            ):
                with refused(503, "store_damaged", f"/{last.name} "):
                    await attempt
        else:
            assert await rig.score(registry, "b") == scores[version - 1]
        await registry.delete("b")
        again, _ = await registry.put("b", str(adapters[7]))
        await registry.put("b", str(adapters[6]))
    async with rig.registry(tmp_path) as registry:
        await sweep_all(registry)
        assert again.version > version and not (await registry.page()).damaged
        assert len(await stored_folders(registry)) == 4
        assert [await rig.score(registry, id) for id in ("a", f"b@{again.version}", "b")] == [
            scores[n] for n in (0, 7, 6)
        ]


async def test_a_store_knows_its_base(rig, model_folder, tmp_path):
    base = identify_base(model_folder, "tiny")
    for dtype in torch.bfloat16, torch.float16:  # moved and cast
        served = shutil.copytree(model_folder, tmp_path / str(dtype))
        tensors = load_file(served / "model.safetensors")
        cast = {name: value.to(dtype) for name, value in tensors.items()}
        save_file(cast, served / "model.safetensors")
        assert default_store(identify_base(served, "moved")) == default_store(base)
    other = make_model(tmp_path / "other", seed=1)
    assert default_store(identify_base(other, "tiny")) != default_store(base)

    store = tmp_path / "store"
    async with rig.registry(store), rig.registry(store, engine=replace(rig.settings, model_folder=str(served))):
        pass
    with refused(409, "store_of_another_base", "'tiny'"):
        async with rig.registry(store, engine=replace(rig.settings, model_folder=str(other))):
            pass


async def test_pages_share_one_listing_until_an_id_is_added(rig, adapters, tmp_path, monkeypatch):
    listings, listdir = [], os.listdir
    monkeypatch.setattr(folder_module.os, "listdir", lambda path: listings.append(str(path)) or listdir(path))
    monkeypatch.setattr(folder_module, "LISTED", 3)
    ids = [f"id{n:02}" for n in range(20)]

    async def walk():
        found, cursor = [], ""
        while cursor is not None:
            page = await reader.page(cursor=cursor, limit=2)
            found, cursor = found + [record.id for record in page.adapters], page.next
        return found

    async with rig.registry(tmp_path) as writer, rig.registry(tmp_path) as reader:
        for id in ids[:-1]:
            await writer.put(id, str(adapters[0]))
        await reader.page(limit=1)
        await asyncio.sleep(2 * folder_module.TICK)
        listings.clear()
        assert await walk() == ids[:-1] and listings.count(f"{tmp_path}/ids") <= 1
        await writer.put(ids[-1], str(adapters[0]))
        assert await walk() == ids
