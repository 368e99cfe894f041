"""Crashes, full disks and outages lose no acknowledged version and leave no half of one."""

import asyncio
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from structlog.testing import capture_logs

from loramux.app.registry.store import bucket as bucket_module
from loramux.app.registry.store import outages
from loramux.app.registry.store.ownership import read_marker
from loramux.app.registry.store.sweeper import sweep
from tests.support.paths import ROOT
from tests.support.server.registry_rig import Relay, refused, stored_folders, sweep_all, tree, until

pytestmark = pytest.mark.anyio


async def interrupt(rig, mode, stores, adapters, wrapper=()):
    summary = msgspec.json.encode(await rig.packer.inspect(adapters[0]))
    command = [*wrapper, sys.executable, "-m", "tests.app.registry.interrupted", mode, stores]
    command += [rig.settings.model_folder, summary, *adapters[:2]]
    samples = msgspec.json.encode(await rig.packer.sample_base(Path(rig.settings.model_folder))).decode()
    done = await asyncio.to_thread(subprocess.run, command, cwd=ROOT, input=samples, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


async def check_every_step(rig, stores, endings, adapters, scores):
    versions = []
    for step, ending in enumerate(endings, 1):
        async with rig.registry(f"{stores}/{step}", keep_versions=1) as registry:
            await sweep_all(registry)
            detail = await registry.describe("a")
            versions.append(detail.version)
            assert detail.version == 2 or ending != "ok"
            assert detail.pinned == (detail.version == 2)
            assert await rig.score(registry, "a") == scores[detail.version - 1]
            assert len(await stored_folders(registry)) == 1
            assert (await registry.put("a", str(adapters[1])))[0].version == 2, "repeating it is safe"
        if "://" not in stores:
            assert tree(f"{stores}/{step}/staging") == []
    assert set(versions[:-1]) == {1, 2}, "it broke on both sides of the commit"


@pytest.mark.soak
async def test_sigkill_at_each_step_of_a_put(rig, store, adapters, scores):
    endings = await interrupt(rig, "kill", store, adapters)
    assert set(endings[:-1]) == {"killed"} and len(endings) > 8
    await check_every_step(rig, store, endings, adapters, scores)


@pytest.mark.soak
async def test_sigkill_at_each_step_of_a_stores_first_tag(rig, adapters, tmp_path):
    states = []
    for step, ending in enumerate(await interrupt(rig, "kill", str(tmp_path), adapters[:1]), 1):
        async with rig.registry(tmp_path / str(step)) as registry:
            tags, marker = (await registry.describe("a")).tags, await read_marker(registry.store.objects)
            assert tags == {"prod": 1} or (not tags and ending == "killed")
            states.append((marker.format, bool(tags)))
    assert list(dict.fromkeys(states[:-1])) == [(1, False), (2, False), (2, True)], "the format is raised first"


@pytest.mark.soak
async def test_a_disk_that_fills_at_each_step_of_a_put(rig, adapters, scores, tmp_path):
    endings = await interrupt(rig, "full", str(tmp_path), adapters)
    assert endings.count("refused") > 15
    await check_every_step(rig, str(tmp_path), endings, adapters, scores)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
async def test_files_then_folders_then_the_entry_are_synced_before_the_answer(rig, adapters, tmp_path):
    strace = "strace", "-f", "-y", "-s", "500", "-o", tmp_path / "trace", "-e", "trace=fsync,link,linkat,/access"
    await interrupt(rig, "trace", str(tmp_path), adapters, strace)
    calls = iter((tmp_path / "trace").read_text().splitlines())
    for expected in (
        r"fsync.*/pending>",
        r"fsync.*/files/[^/]+/adapter_config.json>",
        r"fsync.*/files/[^/]+/adapter_model.safetensors>",
        r"fsync.*/files/[^/]+>",
        r"fsync.*/files>",
        r"fsync.*/staging/\w+/\w+>",
        r"fsync.*/ids>",
        r'link.*/staging/\w+/\w+".*/ids/\w+/1"',
        r"fsync.*/ids/\w+>",
        r"access.*answered",
    ):
        assert any(re.search(expected, call) for call in calls), expected


async def test_a_writer_that_was_taken_for_dead_starts_again(rig, store, adapters, scores):
    async with rig.registry(store) as registry:
        objects, publish, published = registry.store.objects, registry.store.objects.publish, []

        async def stall(staged, prefix):
            await publish(staged, prefix)
            published.append(prefix)
            if len(published) == 1:
                await sweep_all(registry)
                assert await stored_folders(registry) == set()

        objects.publish = stall
        assert (await registry.put("a", str(adapters[3])))[0].version == 1
        assert len(published) == 2
    async with rig.registry(store) as registry:
        assert await rig.score(registry, "a") == scores[3]


@pytest.fixture
async def relay(s3, monkeypatch):
    async with Relay(int(s3.env["AWS_ENDPOINT"].rpartition(":")[2])) as relay:
        monkeypatch.setenv("AWS_ENDPOINT", relay.endpoint)
        yield relay


async def test_an_unreachable_bucket_serves_what_was_last_seen_and_says_so(rig, bucket, relay, adapters, scores):
    async with rig.registry(bucket, max_stale=3600) as registry:
        await registry.put("a", str(adapters[0]))
        relay.cut = True
        with capture_logs() as logs:
            assert [await rig.score(registry, "a") for _ in range(3)] == [scores[0]] * 3
        assert [log["event"] for log in logs] == ["The store is unreachable"]
        assert (registry.outages.reachable, registry.outages.stale_reads) == (False, 3)
        for call in registry.put("a", str(adapters[1])), registry.delete("a"), registry.lease([("b", 1.0)]):
            with refused(503, "store_unreachable"):
                await call
        relay.cut = False
        await until(lambda: registry.outages.reachable)
        assert (await registry.put("a", str(adapters[1])))[0].version == 2


async def test_a_version_is_served_without_the_store_only_for_a_time(rig, bucket, relay, adapters, scores):
    async with rig.registry(bucket, max_stale=3600) as registry:
        for id in "recent", "old":
            await registry.put(id, str(adapters[0]))
        registry.store.checked_at["old"] -= 3600
        relay.cut = True
        assert await rig.score(registry, "recent") == scores[0]
        with refused(503, "store_unreachable"):
            await rig.score(registry, "old")
        relay.cut = False
        assert await rig.score(registry, "old") == scores[0]


@pytest.mark.parametrize("outage", [False, True])
async def test_a_put_whose_reply_from_the_bucket_is_lost(rig, bucket, relay, adapters, scores, outage):
    async with rig.registry(bucket) as registry:
        relay.swallow, relay.cut_after = re.compile(rb"PUT \S+/ids/"), outage
        if outage:
            with refused(503, "store_unreachable"):
                await registry.put("a", str(adapters[2]))
        relay.cut = False
        assert (await registry.put("a", str(adapters[2])))[0].version == 1
        assert relay.swallow is None
        await sweep_all(registry)
    async with rig.registry(bucket) as registry:
        assert await rig.score(registry, "a") == scores[2]


async def test_a_hanging_bucket_holds_up_only_the_first_request(rig, s3, bucket, adapters, scores, monkeypatch):
    async with rig.registry(bucket, max_stale=3600) as registry:
        await registry.put("a", str(adapters[0]))
        with s3.frozen(), monkeypatch.context() as patch:
            patch.setattr(outages, "CHECK_TIMEOUT", 0.1)
            patch.setattr(bucket_module, "ANSWER_TIMEOUT", 0.2)
            assert await rig.score(registry, "a") == scores[0]
            with refused(503, "store_unreachable"):
                await registry.put("a", str(adapters[1]))
            patch.setattr(outages, "CHECK_TIMEOUT", 3600)
            patch.setattr(bucket_module, "ANSWER_TIMEOUT", 3600)
            assert not registry.outages.reachable
            assert await rig.score(registry, "a") == scores[0]


async def test_a_store_that_hangs_after_showing_a_later_entry_ends_the_earlier_one(
    rig, adapters, tmp_path, monkeypatch
):
    async with rig.registry(tmp_path, max_stale=3600) as registry, rig.registry(tmp_path) as other:
        await registry.put("a", str(adapters[0]))
        await other.put("a", str(adapters[1]))
        monkeypatch.setattr(outages, "CHECK_TIMEOUT", 0.1)
        monkeypatch.setattr(registry.store.objects, "read", lambda key: asyncio.sleep(3600))
        with refused(503, "store_unreachable", "has changed"):
            await registry.lease([("a", 1.0)])


async def test_a_folder_that_goes_missing_is_not_taken_for_an_empty_store(rig, adapters, scores, tmp_path):
    async with rig.registry(tmp_path / "store", max_stale=3600) as registry:
        await registry.put("a", str(adapters[0]))
        (tmp_path / "store").rename(tmp_path / "away")
        assert await rig.score(registry, "a") == scores[0]
        for call in registry.put("b", str(adapters[1])), registry.lease([("b", 1.0)]), sweep(registry.store, -1):
            with refused(503, "store_unreachable"):
                await call
        (tmp_path / "away").rename(tmp_path / "store")
        await until(lambda: registry.outages.reachable)
