"""Damage, flags, unloads, quotas and outages, on two real servers. The second has not read what the first was given."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from loramux.app.registry.store.hashes import BLOCK
from loramux.app.registry.store.ids import encode_id
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs
from tests.support.server.registry_rig import KEEP, PROMPT, TENANT_KEY, ask, command, unique, upload, versions
from tests.support.server.serving import scrape, wait_until

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def clean(replicas):
    yield
    page = replicas[0].http.get("/admin/adapters", params={"limit": 1000}).json()
    for id in [item["id"] for item in page["adapters"] + page.get("unloaded", [])] + page.get("damaged", []):
        assert replicas[1].http.delete(f"/admin/adapters/{id}").status_code == 204


def folders(replicas, id):
    return sorted(replicas.store.glob(f"files/{encode_id(id)}.*"))


def findings(replicas, prefix):
    report = command("store", "check", "--store", replicas.store, "--json", status=1)
    return [(found["id"], found["version"]) for found in report["damaged"] if found["id"].startswith(prefix)]


@pytest.mark.parametrize("rank", [8, 512])
def test_altered_weights_fail_their_own_id_alone(replicas, model_folder, tmp_path, rank):
    one, two = replicas
    good = make_adapter(model_folder, tmp_path / "good", seed=rank, r=rank)
    score = pytest.approx(oracle_logprobs(load_oracle(model_folder, good), PROMPT)[-1].max().item(), abs=1e-3)
    assert ((good / WEIGHTS).stat().st_size > BLOCK) == (rank == 512), "only large files are hashed beside the load"
    acme, globex, fresh = (f"{name}/x{rank}" for name in ("acme", "globex", "fresh"))
    for id in acme, globex:
        one.add(id, good)
    with (folders(replicas, acme)[0] / WEIGHTS).open("r+b") as stored:
        stored.seek(-8192, 2)
        stored.write(bytes(4096))

    assert ask(two, acme) == "store_damaged"
    assert two.http.get(f"/admin/adapters/{acme}").json()["tier"] is None
    assert findings(replicas, "") == [(acme, 1)]
    with ThreadPoolExecutor(8) as threads:  # so globex joins acme's load
        replies = list(threads.map(lambda id: ask(two, id), [acme, globex] * 4))
    assert replies[1::2] == [score] * 4 and all(reply in ("store_damaged", score) for reply in replies)
    assert upload(two, fresh, good).status_code == 201
    assert ask(two, fresh) == score


@pytest.mark.parametrize("harm", ["cut", "file", "folder"])
def test_a_put_of_the_same_files_mends_them(replicas, adapters, scores, tmp_path, harm):
    one, two = replicas
    id, good = f"mend/{harm}", unique(adapters[2], tmp_path, harm)
    assert not one.add(id, good)["unchanged"]
    (folder,) = folders(replicas, id)
    if harm == "cut":
        (folder / WEIGHTS).write_bytes((good / WEIGHTS).read_bytes()[:-100])
    elif harm == "file":
        (folder / WEIGHTS).unlink()
    else:
        shutil.rmtree(folder)
    assert ask(two, id) == "store_damaged"
    again = one.add(id, good)
    assert (again["version"], again["unchanged"]) == (1, True)
    assert ask(two, id) == scores[2]
    assert ", 0 damaged" in command("store", "check", "--store", replicas.store)


@pytest.mark.parametrize("has_read_first", [False, True])
def test_a_gap_is_not_the_end_of_the_log(replicas, adapters, scores, has_read_first):
    one, two = replicas
    id = f"gap/{has_read_first}"
    for n in range(1, 6):
        one.add(id, adapters[n])
        if has_read_first and n == 1:
            assert ask(two, id) == scores[1]
    log = replicas.store / "ids" / encode_id(id)
    (log / "2").unlink()
    assert [ask(two, f"{id}{at}") for at in ("", "@1", "@2", "@3")] == [
        scores[5],
        scores[1],
        "store_damaged",
        scores[3],
    ]
    assert "version 2" in two.http.get(f"/admin/adapters/{id}").json()["warnings"][-1]
    assert findings(replicas, id) == [(id, 2)]
    assert two.add(id, adapters[6])["version"] == 6

    (log / "6").unlink()
    assert ask(one, id) == "store_damaged"
    assert one.http.put(f"/admin/adapters/{id}", json={"source": str(adapters[7])}).status_code == 503
    assert one.http.delete(f"/admin/adapters/{id}").status_code == 204
    assert one.add(id, adapters[7])["version"] == 7
    wait_until(lambda: len(folders(replicas, id)) == 1)


def test_files_show_that_a_last_entry_is_lost_though_its_witness_is_too(replicas, adapters):
    one, two = replicas
    for n in 1, 2:
        one.add("tail", adapters[n])
    for name in "2", "last.2":
        (replicas.store / "ids" / encode_id("tail") / name).unlink()
    assert ask(two, "tail") == "store_damaged"
    assert findings(replicas, "tail") == [("tail", None)]
    assert two.http.delete("/admin/adapters/tail").status_code == 204
    assert two.add("tail", adapters[3])["version"] == 3
    wait_until(lambda: len(folders(replicas, "tail")) == 1)


def test_an_unload_frees_the_memory_of_a_replica_that_is_not_asked(replicas, adapters, tmp_path):
    def held():
        return two.http.get("/status").json()["host_adapters"]

    one, two = replicas
    two.add("idle", unique(adapters[0], tmp_path, "idle"))
    before = held()
    assert one.http.post("/v1/unload_lora_adapter", json={"lora_name": "idle"}).is_success
    wait_until(lambda: held() < before, 20)


def test_a_server_without_the_flag_keeps_as_many_versions_as_the_store_says(replicas, adapters):
    for n in range(KEEP + 1):
        replicas[n >= KEEP - 1].add("long", adapters[n % 2])
    assert versions(replicas[0], "long") == list(range(2, KEEP + 2))


@pytest.mark.parametrize("route", ["/v1", ""])
def test_an_unload_keeps_what_came_by_put(replicas, adapters, scores, route):
    one, two = replicas
    id = f"unload{route}"
    path = f"/admin/adapters/{id}"

    def call(action, **more):
        return one.http.post(f"{route}/{action}_lora_adapter", json={"lora_name": id, **more}).status_code

    for n in 1, 2:
        one.add(id, adapters[n])
    assert ask(two, id) == scores[2]
    assert [call("unload"), call("unload")] == [200, 404]
    for n in range(KEEP):  # an RL loop
        assert [call("load", lora_path=str(adapters[3 + n % 2])), call("unload")] == [200, 200]
    wait_until(lambda: len(folders(replicas, id)) == 2)

    assert ask(two, id) == ask(two, f"{id}@1") == "adapter_not_found"
    assert "keeps versions 1 to 2" in two.http.get(path).json()["detail"]
    page = two.http.get("/admin/adapters", params={"prefix": id}).json()
    assert (page["adapters"], page["unloaded"]) == ([], [{"id": id, "version": KEEP + 2, "versions": [1, 2]}])
    assert two.http.put(path, json={"version": 3}).status_code == 410
    assert two.http.put(path, json={"version": 1}).json()["version"] == KEEP + 3
    assert [ask(one, id), ask(one, f"{id}@2")] == scores[1:3]
    assert call("unload") == 200 and two.http.delete(path).status_code == 204
    wait_until(lambda: not folders(replicas, id))


def test_a_put_can_be_for_a_new_id_only(replicas, adapters):
    def create(n):
        reply = upload(replicas[n % 2], "once", adapters[n], **{"If-None-Match": "*"})
        return reply.status_code, reply.json().get("code")

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(create, range(4))) == [(201, None), *[(412, "adapter_exists")] * 3]
    replicas[0].http.post("/v1/unload_lora_adapter", json={"lora_name": "once"})
    assert create(4) == (412, "adapter_exists")


def test_a_keys_quota_holds_across_replicas_and_a_delete_frees_it(replicas, adapters):
    def put(n, id, content=0):
        return upload(replicas[n % 2], f"tenant/{id}", adapters[content], Authorization=f"Bearer {TENANT_KEY}")

    fit = 300_000 // (sum(path.stat().st_size for path in adapters[0].glob("adapter_*")) + 4096)
    assert fit > 1 and [put(n, n).status_code for n in range(fit + 2)] == [201] * fit + [413] * 2
    assert put(0, 0, content=1).json()["code"] == "quota_exceeded"
    assert put(0, 0).json()["unchanged"]
    replicas[0].add("other", adapters[0])
    replicas[1].http.delete("/admin/adapters/tenant/0")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda id: put(0, id).is_success, "abcd")) <= 1
    assert put(0, "e").is_success or put(0, "f").json()["code"] == "quota_exceeded"
    assert len(replicas[0].http.get("/admin/adapters", params={"prefix": "tenant/"}).json()["adapters"]) == fit


@pytest.mark.anyio
async def test_a_replica_without_the_store_refuses_an_id_that_has_changed(rig, replicas, adapters, scores):
    """The store moves, so that only the replica in this process has it."""
    server, moved = replicas[0], replicas.store.with_name("moved")
    for id, n in ("changed", 0), ("changed", 1), ("removed", 2), ("same", 3):
        server.add(id, adapters[n])
    replicas.store.rename(moved)
    try:
        async with rig.registry(moved, redis_url=replicas.redis_url, port=1) as other:
            assert await asyncio.to_thread(ask, server, "changed") == scores[1]
            await other.roll_back("changed", 1)
            await other.delete("removed")
            assert [ask(server, id) for id in ("changed", "removed", "same")] == [*["store_unreachable"] * 2, scores[3]]
            assert scrape(server)("loramux_stale_reads_total") == 2
    finally:
        moved.rename(replicas.store)
    wait_until(lambda: ask(server, "changed") == scores[0])
    assert ask(server, "removed") == "adapter_not_found"
