"""Tags and labels in the store: what they keep, and the format that they need."""

import json
from contextlib import closing

import pytest

from loramux.app.registry import quotas
from loramux.app.registry.metadata import Edits
from loramux.app.registry.scope import Scope
from loramux.app.registry.store.backup import back_up
from loramux.app.registry.store.check import check_store
from loramux.app.registry.store.layout import entry_key
from loramux.app.registry.store.objects import open_objects
from loramux.app.registry.store.ownership import read_marker
from loramux.app.registry.store.records import Entry, Kept, decode_entry, encode_entry
from loramux.lora.memory.extents import aligned
from tests.support.server.registry_rig import refused, stored_folders, sweep_all, unique

pytestmark = pytest.mark.anyio


async def push(registry, adapters, count, id="a", **options):
    """Version v has the weights of adapters[v % 8]."""
    for _ in range(count):
        version = (await registry.store.head(id)).version + 1
        await registry.put(id, str(adapters[version % 8]), **options)


async def tag(registry, id="a", **tags):
    return await registry.amend(id, edits=Edits(tags))


async def kept(registry):
    return list((await registry.store.head("a")).kept)


async def test_a_tagged_version_outlasts_retention_sweeps_a_restart_and_a_backup(rig, store, adapters, scores):
    async with rig.registry(store, keep_versions=2) as registry:
        await push(registry, adapters, 2)
        before = await read_marker(registry.store.objects)
        await tag(registry, prod=1, next={1: 0, 2: 5})
        await push(registry, adapters, 3, pinned=True)
        await sweep_all(registry)
        assert await kept(registry) == [1, 2, 4, 5] and len(await stored_folders(registry)) == 4
        with closing(open_objects(f"{store}-copy")) as copy:
            assert (await back_up(registry.store, before, copy)).versions == 4
            assert (before.format, (await read_marker(copy)).format) == (1, 2)
    async with rig.registry(f"{store}-copy") as registry:
        assert [await rig.score(registry, name) for name in ("a@prod", "a@next", "a")] == [*scores[1:3], scores[5]]
        report = await check_store(registry.store)
        assert (report.versions, report.damaged) == (4, [])
        await tag(registry, prod=5, next=None)
        await sweep_all(registry)
        assert (await tag(registry, prod=2)).tags == {"prod": 2}, "a move can be undone until the next version"
        await push(registry, adapters, 1)
        await sweep_all(registry)
        assert await kept(registry) == [2, 5, 6] and len(await stored_folders(registry)) == 3
        with refused(410, "version_retired", "versions 2, 5 to 6"):
            await tag(registry, prod=1)


async def test_tags_do_not_end_the_default_retention(rig, adapters, tmp_path):
    """Without retention.json, an id that has more than 10 versions loses none. Those that tags kept do not count."""
    async with rig.registry(tmp_path) as registry:
        await push(registry, adapters, 2)
        await tag(registry, prod={1: 1, 2: 1})
        await push(registry, adapters, 11)
        assert await kept(registry) == [1, 2, *range(4, 14)]
        await tag(registry, prod=None)
        await push(registry, adapters, 1)
        assert await kept(registry) == list(range(5, 15))


async def test_an_unload_keeps_tagged_versions_and_a_delete_takes_all(rig, adapters, scores, tmp_path):
    async with rig.registry(tmp_path) as registry:
        await push(registry, adapters, 3, origin="load")
        await registry.amend("a", edits=Edits({"prod": 2}, {"team": "x"}))
        await registry.unload("a")
        await sweep_all(registry)
        assert await kept(registry) == [2]
        for call in rig.score(registry, "a@prod"), tag(registry, prod=None):
            with refused(404, "adapter_not_found", "was unloaded"):
                await call
        await push(registry, adapters, 1, origin="load")
        assert await rig.score(registry, "a@prod") == scores[2]
        await registry.delete("a")
        await push(registry, adapters, 1)
        record = await registry.describe("a")
        assert (record.tags, record.labels, record.etag) == ({}, {}, "5")


async def test_a_tag_is_not_moved_to_a_damaged_version_but_can_leave_one(rig, adapters, tmp_path):
    async with rig.registry(tmp_path) as registry:
        await push(registry, adapters, 1)
        await tag(registry, old=1)
        (tmp_path / "files" / registry.store.last_seen("a").folder / "adapter_config.json").write_text("{}")
        await push(registry, adapters, 1)
        with refused(503, "store_damaged", "adapter_config.json"):
            await tag(registry, prod={1: 1, 2: 1})
        with refused(503, "store_damaged", "adapter_config.json"):
            await push(registry, adapters, 1, edits=Edits({"prod": 1}))
        record = await tag(registry, old=2)
        assert (record.version, record.tags) == (2, {"old": 2})


async def test_a_pin_holds_what_tags_name_within_half_of_the_memory(rig, adapters, scores, tmp_path):
    def pinned(registry):
        entries = registry.residents.host.entries.values()
        return sorted(version for entry in entries if entry.pins for version in entry.versions["a"])

    host = 6 * aligned((await rig.packer.inspect(adapters[0])).bytes)
    async with rig.registry(tmp_path, host=host) as registry:
        await push(registry, adapters, 1, pinned=True)
        await tag(registry, prod=1)
        await push(registry, adapters, 3)
        await tag(registry, prod={1: 9, 2: 1})
        for n in range(6):
            await registry.put("other", str(unique(adapters[0], tmp_path / "other", n)))
        assert pinned(registry) == [1, 2, 4] and {(1, "device"), (2, "device")} < set(registry.residents.tiers("a"))
        assert [(await registry.describe(name)).pinned for name in ("a@prod", "a@3", "a")] == [True, False, True]
        await tag(registry, next=3)
        [warning] = (await registry.describe("a")).warnings
        assert pinned(registry) == [1, 2, 4] and "version 3" in warning and "--host-adapter-memory" in warning
        await tag(registry, prod=1)
        assert pinned(registry) == [1, 3, 4] and not (await registry.describe("a")).warnings
    async with rig.registry(tmp_path, host=host) as registry:
        assert pinned(registry) == [1, 3, 4] and await rig.score(registry, "a@prod") == scores[1]
        await registry.amend("a", pinned=False)
        assert not any(entry.holds for entry in registry.residents.host.entries.values())


async def test_a_key_over_its_quota_can_undo_a_release_and_remove_but_not_add(rig, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(quotas, "SPARE_MOVES", 2, raising=False)
    full = Scope(prefixes=("a",), max_store_bytes=1)
    async with rig.registry(tmp_path) as registry:
        await push(registry, adapters, 2)
        await registry.amend("a", edits=Edits({"prod": {1: 9, 2: 1}}, {"team": "x"}))
        for edits in Edits({"new": 1}), Edits(labels={"team": "y"}):
            with refused(413, "quota_exceeded"):
                await registry.amend("a", scope=full, edits=edits)
        for target in {1: 1, 2: 1}, 2, 1, 1:  # of which the first and the third are moves
            await registry.amend("a", scope=full, edits=Edits({"prod": target}))
        with refused(413, "quota_exceeded"):
            await registry.amend("a", scope=full, edits=Edits({"prod": 2}))
        for edits in Edits(labels={"team": None}), Edits({"prod": None}):
            record = await registry.amend("a", scope=full, edits=edits)
        assert (record.tags, record.labels, record.etag) == ({}, {}, "2.6")


async def test_only_what_format_1_cannot_say_raises_a_stores_format(rig, adapters, tmp_path):
    named = unique(adapters[0], tmp_path / "named", 0)
    (named / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", "additional_chat_templates/tool_use.jinja":
        (named / name).write_text("{{ messages[0].content }}")
    changes = {
        "tag": (2, lambda registry: tag(registry, prod=1)),
        "label": (2, lambda registry: registry.amend("a", edits=Edits(labels={"team": ""}))),
        "unload": (2, lambda registry: registry.unload("a")),
        "templates": (2, lambda registry: registry.put("a", str(named))),
        "no tag": (1, lambda registry: tag(registry, prod=None)),
        "pin": (1, lambda registry: registry.amend("a", pinned=True)),
        "delete": (1, lambda registry: registry.delete("a")),
    }
    for name, (format, change) in changes.items():
        async with rig.registry(store := tmp_path / "stores" / name) as registry:
            await push(registry, adapters, 1)
            await change(registry)
            stored = json.loads((store / entry_key("a", registry.store.last_seen("a").number)).read_bytes())
            assert json.loads((store / "store.json").read_bytes())["format"] == stored.get("format", 1) == format, name
            assert (stored["id"] == "a") == (format == 1), "a running server of format 1 checks the id"


def test_an_entry_of_format_2_is_read_as_the_docs_give_it():
    """Users have such stores, so this data must never need an edit."""
    stored = (
        b'{"format":2,"id":"any text","entry":{"id":"a","number":9,"writer":"1767225600-a1","time":1767225600.5,'
        b'"version":4,"oldest":1,"pinned_at":0,"folder":null,"content":null,"versions":[[1,856,false],[4,856,true]],'
        b'"from_flag":[],"tags":{"next":4,"prod":{"1":90,"4":0.5}},"labels":{"team":"x"},"revision":2,"spared":[1]},'
        b'"crc":"f2e8e6d7"}'
    )
    entry = decode_entry(stored)
    assert (entry.tags, entry.labels, entry.etag) == ({"next": 4, "prod": {1: 90, 4: 0.5}}, {"team": "x"}, "4.2")
    assert (entry.kept, entry.spared) == ([1, 4], (1,)) and decode_entry(encode_entry(entry)) == entry
    with pytest.raises(ValueError, match="checksum"):
        decode_entry(stored.replace(b"90", b"91"))
    gap = Entry(id="a", version=3, content=object()).keeping([Kept(1, 0, False), Kept(3, 0, False)])
    assert gap.format == 2
