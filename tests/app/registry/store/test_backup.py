"""A backup of a store that changes faster than it can be copied."""

from contextlib import closing
from unittest.mock import patch

import pytest

from loramux.app.registry.store.backup import back_up
from loramux.app.registry.store.check import check_store
from loramux.app.registry.store.ids import encode_id
from loramux.app.registry.store.objects import open_objects
from loramux.app.registry.store.ownership import read_marker
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.sweeper import sweep
from loramux.app.registry.store.version_files import copy_out
from tests.support.server.registry_rig import refused, stored_folders, sweep_all

pytestmark = pytest.mark.anyio


async def copy(source, target, before_each_version=None):
    async def slowly(store, entry, staged):
        if before_each_version:
            await before_each_version(entry)
        await copy_out(store, entry, staged)

    with (
        closing(open_objects(str(source))) as objects,
        closing(open_objects(str(target))) as copied,
        patch("loramux.app.registry.store.backup.copy_out", slowly),
    ):
        return await back_up(Store(objects), await read_marker(objects), copied)


@pytest.mark.parametrize("first_hold_lapses", [False, True])
async def test_a_backup_is_whole_though_every_version_is_retired_meanwhile(
    rig, store, adapters, scores, first_hold_lapses
):
    target = f"{store}-copy"
    async with rig.registry(store, keep_versions=2) as registry:

        async def churn(entry=None):
            if first_hold_lapses and entry and not lapsed:
                for name in await registry.store.objects.names("pending"):
                    if ".hold." in name:
                        lapsed.append(await registry.store.objects.remove(f"pending/{name}"))
            for _ in range(2):
                version = (await registry.store.head("a")).version + 1
                await registry.put("a", str(adapters[version % 8]), pinned=True)
            await sweep(registry.store, grace=-1)

        lapsed = []
        await churn()
        report = await copy(store, target, churn)
        assert (report.adapters, report.versions, report.damaged) == (1, 2, [])
        await sweep_all(registry)
        assert len(await stored_folders(registry)) == 2, "the hold has ended"
    async with rig.registry(target) as restored:
        version = 6 if first_hold_lapses else 2
        assert [await rig.score(restored, id) for id in (f"a@{version - 1}", "a")] == scores[version - 1 : version + 1]
        assert (await check_store(restored.store)) == report
        assert len(await stored_folders(restored)) == 2 and (await restored.describe("a")).pinned
        await restored.put("a", str(adapters[0]))
        assert len((await restored.describe("a")).versions) == 2


async def test_a_backup_names_damage_and_is_never_taken_for_more_than_it_is(rig, adapters, scores, tmp_path):
    store = tmp_path / "store"
    async with rig.registry(store) as registry:
        for n, id in enumerate("abc"):
            await registry.put(id, str(adapters[n]))
    next(store.glob(f"files/{encode_id('a')}.*/adapter_config.json")).unlink()
    (store / "ids" / encode_id("b") / "1").unlink()
    report = await copy(store, tmp_path / "copy")
    assert {(found.id, found.version) for found in report.damaged} == {("a", 1), ("b", None)}
    async with rig.registry(tmp_path / "copy") as restored:
        assert await rig.score(restored, "c") == scores[2]
        for id in "ab":
            with refused(503, "store_damaged"):
                await rig.score(restored, id)
    for taken in store, tmp_path / "copy":
        with refused(409, "store_exists"):
            await copy(store, taken)

    async def fail(entry):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await copy(store, tmp_path / "cut", fail)
    with refused(409, "store_format", "not finished"):
        async with rig.registry(tmp_path / "cut"):
            pass
