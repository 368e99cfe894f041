"""What trainers meet at a server's start, in a long pause and at its end. Each test spends its server."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs
from tests.support.server.fleets import by_replica, process_of, replicas_of, serve_fleet, url_of
from tests.support.server.keys import bearer, hang_up, table
from tests.support.server.serving import serve, wait_until
from tests.support.server.trainers import (
    DEFAULT_MEMORY,
    KEEP,
    await_sequences,
    call,
    check_a_whole_batch_is_served,
    is_paused,
    pause_behind,
    pausing,
    status,
)

BODY = {"input_ids": list(range(100, 140)), "max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
LIMIT = 10  # seconds, of the queue and the watchdog


@pytest.mark.soak
def test_a_trainer_that_comes_during_the_load_waits_and_then_gets_a_whole_batch(model_folder, tmp_path):
    adapter = make_adapter(model_folder, tmp_path / "a")
    options = {"env": DEFAULT_MEMORY, "wait": False, "stop_engine": True}
    with serve(model_folder, "--adapter-root", tmp_path, **options) as server, ThreadPoolExecutor(3) as pool:
        try:
            early = [pool.submit(server.http.get, path) for path in ("/v1/models", "/server_info?config_format=json")]
            push = pool.submit(call, server, "/load_lora_adapter", json={"lora_name": "a", "lora_path": str(adapter)})
            assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
            assert server.http.get("/v1/models", headers=bearer("wrong")).status_code == 401
            assert not any(each.done() for each in (*early, push))
        finally:
            os.kill(server.engine_pid, signal.SIGCONT)
        models, info = (each.result().json() for each in early)
        assert models["data"][0]["max_model_len"] == info["vllm_config"]["model_config"]["max_model_len"] == 512
        assert push.result()["success"]

        oracle = load_oracle(model_folder, adapter)
        for choice in check_a_whole_batch_is_served(server, "a", tokens=3)[::500]:
            rows = oracle_logprobs(oracle, choice["prompt_token_ids"] + choice["token_ids"])[-4:-1]
            expected = rows[range(3), choice["token_ids"]].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.soak
def test_on_two_ranks_a_pause_outlasts_every_timeout_and_sigterm_ends_it(model_folder, tmp_path):
    adapter = make_adapter(model_folder, tmp_path / "a")
    flags = "--tensor-parallel", 2, "--max-queue-wait", LIMIT, "--engine-timeout", LIMIT, "--drain-timeout", 120
    with serve(model_folder, *flags, "--adapter-root", tmp_path) as server, ThreadPoolExecutor(4) as pool:
        assert server.http.get("/get_world_size").json() == {"world_size": 2}
        expected = server.generate(**BODY)["output_ids"]
        kept, paused = pause_behind(server, pool, BODY, "/pause?mode=keep")
        paused.result()
        held = pool.submit(server.generate, adapter_id="a", **BODY)
        await_sequences(server, 2)
        server.http.put("/admin/adapters/a", json={"source": str(adapter), "pinned": True}).raise_for_status()
        time.sleep(LIMIT + 1)
        assert (status(server)["sequences"], status(server)["device_adapters"]) == (2, 1)

        server.process.terminate()
        assert (kept.result()["output_ids"], kept.result()["usage"]["cached_tokens"]) == (expected, 0)
        best = oracle_logprobs(load_oracle(model_folder, adapter), BODY["input_ids"])[-1].argmax()
        assert held.result()["output_ids"][0] == best
        assert server.process.wait(60) == 0 and "Traceback" not in server.log()


@pytest.mark.fleet
def test_a_fleet_is_paused_as_a_whole_and_so_is_a_replica_that_restarts(model_folder, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(table("trainer", "first", role="admin", prefixes=[""]))
    with serve_fleet(model_folder, 2, "--keys", keys, "--drain-timeout", 120, wait=False) as fleet:
        assert fleet.http.get("/v1/models", timeout=300).json()["data"][0]["max_model_len"] == 512
        replicas = replicas_of(fleet)

        def on_each(path, method="GET", **options):
            return [fleet.http.request(method, url_of(name) + path, **options).json() for name in replicas_of(fleet)]

        def cached():
            return [each["usage"]["cached_tokens"] for each in on_each("/generate", "POST", json=BODY)]

        assert (cached(), cached()) == ([0, 0], [32, 32])
        assert call(fleet, "/reset_prefix_cache")["success"] and cached() == [0, 0]
        assert fleet.http.post("/pause", headers=bearer("wrong")).status_code == 401
        assert [fleet.http.post("/pause?mode=x").status_code, fleet.http.get("/pause").status_code] == [400, 405]
        assert not is_paused(fleet) and fleet.generate(**BODY)["finish_reason"] == "length"

        with pausing(fleet) as pool:
            call(fleet, KEEP, headers=bearer("first"))
            assert is_paused(fleet) and on_each("/is_paused") == [{"is_paused": True}] * 2
            keys.write_text(table("trainer", "second"))
            hang_up(fleet)
            process_of(replicas[0]).kill()
            wait_until(lambda: len({*replicas_of(fleet)} - {replicas[0]}) == 2, 300)
            held = []
            while not all(by_replica(fleet, "loramux_sequences_waiting").values()):
                held.append(pool.submit(fleet.generate, **BODY))
                await_sequences(fleet, len(held))
            assert on_each("/is_paused") == [{"is_paused": True}] * 2
            assert call(fleet, "/abort_requests")["aborted"] == len(held)
            assert {(each.result()["finish_reason"], len(each.result()["output_ids"])) for each in held} == {
                ("abort", 0)
            }
            call(fleet, "/continue_generation")
            assert on_each("/is_paused") == [{"is_paused": False}] * 2

        with ThreadPoolExecutor(1) as pool:
            call(fleet, "/pause_generation")
            last = pool.submit(fleet.generate, **BODY)
            await_sequences(fleet, 1)
            fleet.process.terminate()
            assert last.result()["finish_reason"] == "length"
        assert fleet.process.wait(100) == 0
