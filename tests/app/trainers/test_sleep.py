"""Sleep and wake, on the routes' server."""

import pytest

from tests.support.server.keys import bearer
from tests.support.server.serving import scrape
from tests.support.server.trainers import await_sequences, call, is_paused, pause_behind, pausing, status

IDS = [0, 50, 60, 70]
SHORT = {"input_ids": IDS, "max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
ASLEEP, AWAKE = {"status": "sleeping", "released": ["kv_cache", "weights"]}, {"status": "awake", "released": []}


@pytest.fixture
def pool(server):
    with pausing(server) as pool:
        try:
            yield pool
        finally:
            server.http.post("/wake_up")
            server.http.delete("/admin/adapters/sleep/policy")


def is_sleeping(server, **options):
    return server.http.get("/is_sleeping", **options).json()["is_sleeping"]


def test_a_trainer_pushes_during_a_sleep_and_wakes_the_parts_one_by_one(server, world, pool):
    body = SHORT | {"adapter_id": "sleep/policy"}
    server.http.put("/admin/adapters/sleep/policy", json={"source": str(world.root / "a"), "pinned": True})
    kept, slept = pause_behind(server, pool, body, "/sleep?level=2&mode=keep")
    assert slept.result() == call(server, "/sleep?mode=keep") == ASLEEP and is_sleeping(server)
    held = pool.submit(server.generate, **body)
    await_sequences(server, 2)
    server.http.put("/admin/adapters/sleep/policy", json={"source": str(world.root / "b")}).raise_for_status()
    assert call(server, "/wake_up?tags=weights") == {"status": "sleeping", "released": ["kv_cache"]}
    assert (status(server)["device_adapter_bytes"], kept.done(), held.done()) == (0, False, False)
    assert scrape(server)("loramux_asleep") == 1 and server.http.get("/ready").is_success

    assert call(server, "/wake_up?tags=kv_cache&tags=scheduling") == AWAKE
    assert not is_sleeping(server) and not is_paused(server)
    assert [each.result()["output_ids"] for each in (kept, held)] == [world.greedy(name, IDS, 6) for name in "ab"]


def test_a_sleep_aborts_the_open_requests_and_forgets_the_prefixes(server, pool):
    def cached():
        return server.generate(input_ids=list(range(200, 240)), max_new_tokens=1)["usage"]["cached_tokens"]

    cached()
    assert call(server, "/sleep?level=0") == {"status": "sleeping", "released": []} and is_sleeping(server)
    assert call(server, "/wake_up?tags=scheduling") == AWAKE and cached() == 32
    begun, slept = pause_behind(server, pool, SHORT | {"max_new_tokens": 30}, "/sleep")
    assert slept.result() == ASLEEP and begun.result()["finish_reason"] == "abort"
    assert call(server, "/wake_up") == call(server, "/wake_up") == AWAKE and cached() == 0


def test_sglangs_routes_neither_begin_nor_end_a_pause(server, world, pool):
    assert call(server, "/release_memory_occupation", json={}) == ASLEEP and not is_paused(server)
    held = pool.submit(server.generate, **SHORT)
    await_sequences(server, 1)
    call(server, "/pause_generation")
    call(server, "/continue_generation")
    assert is_sleeping(server) and status(server)["sequences"] == 1
    call(server, "/pause_generation")
    resumed = call(server, "/resume_memory_occupation", json={"tags": ["weights", "kv_cache", "cuda_graph"]})
    assert resumed == {"status": "sleeping", "released": []} and status(server)["sequences"] == 1
    call(server, "/continue_generation")
    assert held.result()["output_ids"] == world.greedy(None, IDS, 6)


def test_a_call_that_is_refused_changes_nothing(server, pool):
    for path, body in (
        ("/sleep?level=3", None),
        ("/sleep?tags=x", None),
        ("/release_memory_occupation", {"tags": ["x"]}),
    ):
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400 and ("level" if "level" in path else "kv_cache") in reply.text
    for path in "/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation":
        assert {server.http.post(path, headers=bearer(key)).status_code for key in ("acme-app", "acme")} == {403}
    assert not is_sleeping(server, headers=bearer("acme-app"))
