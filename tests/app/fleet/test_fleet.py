"""Three replicas on Ray, with a real Redis. The tests share them, until one stops them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import anthropic
import httpx
import openai
import psutil
import pytest

from tests.support.models.tiny import load_oracle, make_adapter, make_model, make_tokenizer, oracle_logprobs
from tests.support.server.fleets import (
    HOLDS_A_THIRD,
    by_replica,
    confined,
    drive,
    engine_of,
    process_of,
    register_many,
    replicas_of,
    serve_fleet,
    url_of,
    zipf,
)
from tests.support.server.keys import bearer, hang_up, table
from tests.support.server.registry_rig import variant
from tests.support.server.services import redis_server
from tests.support.server.serving import ADMIN_KEY, wait_until

pytestmark = pytest.mark.fleet

ACME = {"Authorization": "Bearer the-key-of-acme"}
LONG = {"prompt": "Hi", "max_new_tokens": 8000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "Hi", "max_new_tokens": 4, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    model = make_model(root / "model", max_position_embeddings=8192)
    (root / "keys.toml").write_text('[acme]\nkey = "the-key-of-acme"\nrole = "admin"\nprefixes = ["acme/"]')
    with redis_server(root) as redis:
        yield SimpleNamespace(root=root, model=model, adapter=make_adapter(model, root / "a", seed=1), redis=redis)


@pytest.fixture(scope="module")
def fleet(world):
    flags = "--redis-url", world.redis.url, "--keys", world.root / "keys.toml"
    limits = "--host-adapter-memory", HOLDS_A_THIRD, "--max-body-bytes", "64KiB", "--drain-timeout", 2
    with serve_fleet(world.model, 3, *flags, *limits, "--log-format", "json") as server:
        server.ids = register_many(server, world.adapter, world.root)
        server.add("a", world.adapter)
        yield server


def sequences(fleet):
    return fleet.http.get("/status").json()["sequences"]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@contextmanager
def engines_paused(fleet):
    engines = [engine_of(name) for name in replicas_of(fleet)]
    for engine in engines:
        engine.suspend()
    try:
        yield
    finally:
        for engine in engines:
            with suppress(psutil.NoSuchProcess):
                engine.resume()


def test_every_protocol_gives_pefts_text_on_the_replica_that_holds_the_adapter(fleet, world):
    tokenizer, oracle = make_tokenizer(), load_oracle(world.model, world.adapter)
    ids = tokenizer.encode("Hi")
    for _ in range(4):
        ids.append(int(oracle_logprobs(oracle, ids)[-1].argmax()))
    text = tokenizer.decode(ids[-4:], skip_special_tokens=True)
    assert fleet.generate(adapter_id="a", **SHORT)["text"] == text
    before = by_replica(fleet, "loramux_generated_tokens_total")

    assert "".join(event["text"] for event in fleet.stream(adapter_id="a", **SHORT)) == text
    sampling = {"max_new_tokens": 4, "temperature": 0}
    assert fleet.generate(text="Hi", lora_path="a", sampling_params=sampling)["text"] == text
    assert fleet.generate(inputs="Hi", parameters={"adapter_id": "a", "max_new_tokens": 4})["generated_text"] == text
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=ADMIN_KEY, max_retries=0) as client:
        chunks = client.completions.create(model="a", prompt="Hi", max_tokens=4, temperature=0, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert "a" in [model.id for model in client.models.list()]
    tokens = {"model": "a", "token_ids": ids[:-4], "sampling_params": {"max_tokens": 4, "temperature": 0}}
    assert fleet.http.post("/inference/v1/generate", json=tokens).json()["choices"][0]["token_ids"] == ids[-4:]
    assert fleet.http.get("/inference/v1/generate").status_code == 405  # by which TRL finds it
    assert fleet.http.get("/tokenizer_info?model=a").json()["eos_token"] == "</s>"
    said, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0, "ignore_eos": True}
    response = fleet.http.post("/v1/responses", json=greedy | {"model": "a", "input": said, "max_output_tokens": 4})
    with (
        anthropic.Anthropic(base_url=fleet.url, api_key=ADMIN_KEY, max_retries=0) as sdk,
        sdk.messages.stream(model="a", messages=said, max_tokens=4, extra_body=greedy) as stream,
    ):
        assert stream.get_final_text() == response.json()["output"][0]["content"][0]["text"]
    assert list((by_replica(fleet, "loramux_generated_tokens_total") - before).values()) == [28]


def test_keys_tenants_and_uploads_work_as_on_one_replica(fleet, world):
    files = [("files", (path.name, path.read_bytes())) for path in world.adapter.glob("adapter_*")]
    assert fleet.http.put("/admin/adapters/acme/up", files=files, headers=ACME).status_code == 201  # over 64 KiB
    assert fleet.http.put("/admin/adapters/up", files=files, headers=ACME).status_code == 403
    assert fleet.http.put("/admin/adapters/acme//up", files=files, headers=ACME).status_code == 400
    for id, status in ("acme/up", 200), ("a", 404):
        assert fleet.http.post("/generate", json=SHORT | {"adapter_id": id}, headers=ACME).status_code == status
    own = fleet.http.get("/status", headers=ACME).json()
    assert own["generated_tokens"] == 4 and "running" not in own
    assert fleet.http.get("/metrics", headers=ACME).status_code == 403
    for method, path in ("POST", "/generate"), ("GET", "/status"), ("GET", "/metrics"):
        reply = fleet.http.request(method, path, headers={"Authorization": "Bearer wrong"})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    for path in "/", "/health", "/ready":
        assert httpx.get(fleet.url + path, trust_env=False).status_code == 200
    assert fleet.http.head("/ready").status_code == 200
    assert fleet.http.get("/admin/adapters?prefix=acme%2F").json()["adapters"][0]["id"] == "acme/up"
    assert fleet.http.delete("/admin/adapters/acme/up", headers=ACME).status_code == 204


def test_a_split_follows_its_id_and_its_figures_are_summed(fleet, world):
    def counted():
        report = fleet.http.get("/admin/splits?id=split").json()
        assert report["replicas"] == replicas_of(fleet)
        return {int(version): own["outcomes"].get("ok") for version, own in report["tags"]["prod"].items()}

    for number in 1, 2:
        fleet.add("split", variant(world.adapter, world.root / "split", 200 + number))
    fleet.http.put("/admin/adapters/split", json={"tags": {"prod": {1: 1, 2: 1}}}).raise_for_status()
    bodies = [SHORT | {"adapter_id": "split@prod", "user": user} for user in range(6)]
    drawn = [fleet.generate(**body)["adapter"]["version"] for body in bodies]
    assert sorted(by_replica(fleet, "loramux_version_requests_total").values()) == [0, 0, 6]
    for url in map(url_of, replicas_of(fleet)):
        assert [fleet.http.post(f"{url}/generate", json=body).json()["adapter"]["version"] for body in bodies] == drawn
    wait_until(lambda: counted() == {version: 4 * drawn.count(version) for version in (1, 2)})
    assert fleet.http.get("/admin/splits?id=split", headers=ACME).status_code == 404
    direct, relayed = (fleet.http.get(f"{url}/admin/adapters/split@1?format=tar") for url in (url, fleet.url))
    assert relayed.content == direct.content and relayed.headers["content-type"] == "application/x-tar"


def test_bad_bodies_get_the_replicas_own_answer(fleet):
    large = json.dumps({"prompt": "x" * 1_000_000}).encode()
    for content, code in (b"{", "malformed_json"), (large, "body_too_large"), (iter([large]), "body_too_large"):
        reply = fleet.http.post("/generate", content=content, headers={"X-Request-Id": "mine"})
        assert (reply.json()["code"], reply.headers["x-request-id"]) == (code, "mine")
    assert "error" in fleet.http.post("/v1/completions", json={"model": "none", "prompt": "Hi"}).json()


def test_a_client_that_leaves_cancels_its_request(fleet):
    before = fleet.http.get("/status").json()["generated_tokens"]
    with fleet.http.stream("POST", "/generate", json=LONG) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith("data: ")
        assert sequences(fleet) == 1  # so the event came before the end
        lines.close()
    with pytest.raises(httpx.ReadTimeout):
        fleet.http.post("/generate", json=LONG | {"stream": False}, timeout=0.3)
    wait_until(lambda: not sequences(fleet))
    assert fleet.http.get("/status").json()["generated_tokens"] - before < LONG["max_new_tokens"]


def test_a_hot_adapter_spills_and_replicas_take_whole_batches(fleet):
    with ThreadPoolExecutor(90) as pool, engines_paused(fleet):
        replies = [pool.submit(fleet.generate, adapter_id="a", **SHORT) for _ in range(90)]
        wait_until(lambda: sequences(fleet) == 90)
        waiting = by_replica(fleet, "loramux_sequences_waiting")
    assert len({reply.result()["text"] for reply in replies}) == 1
    assert len(+waiting) >= 2 and max(waiting.values()) <= 60


def test_routing_makes_a_third_of_round_robins_loads(fleet):
    traffic = zipf(fleet.ids, 3000)
    loads, busiest = drive(fleet, traffic)
    assert 3 * loads <= drive(fleet, traffic, round_robin=True)[0] and busiest <= 1.5
    assert list(by_replica(fleet, "loramux_adapters", tier="host").values()) == [32, 32, 32]


@pytest.mark.parametrize(
    "victim_of", [lambda name: process_of(name).parent(), process_of, engine_of], ids=["actor", "server", "engine"]
)
def test_a_killed_replica_fails_only_its_own_requests_and_is_replaced(fleet, victim_of):
    expected = {id: fleet.generate(adapter_id=id, **SHORT)["text"] for id in fleet.ids}
    before = replicas_of(fleet)
    with ThreadPoolExecutor(24) as pool, engines_paused(fleet):
        replies = [pool.submit(fleet.http.post, "/generate", json=SHORT | {"adapter_id": id}) for id in fleet.ids[:24]]
        wait_until(lambda: sequences(fleet) == 24)
        ((victim, running),) = by_replica(fleet, "loramux_sequences_waiting").most_common(1)
        victim_of(victim).kill()
        wait_until(lambda: sum(reply.done() for reply in replies) == running)
    assert sorted(reply.result().status_code for reply in replies) == [200] * int(24 - running) + [503] * int(running)
    assert {id: fleet.generate(adapter_id=id, **SHORT)["text"] for id in fleet.ids} == expected

    (new,) = wait_until(lambda: set(replicas_of(fleet)) - set(before), 120)
    for id, text in expected.items():
        assert fleet.http.post(f"{url_of(new)}/generate", json=SHORT | {"adapter_id": id}).json()["text"] == text


def test_a_stream_is_cut_with_its_replica_and_requests_wait_while_there_is_none(fleet):
    with fleet.http.stream("POST", "/generate", json=LONG) as reply:
        next(lines := reply.iter_lines())
        for name in replicas_of(fleet):
            process_of(name).kill()
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
    assert fleet.http.get("/ready").json()["code"] == "no_replica"
    assert fleet.generate(adapter_id="a", **SHORT)["usage"]["completion_tokens"] == 4
    wait_until(lambda: len(replicas_of(fleet)) == 3, 120)


def test_a_replica_that_hangs_is_replaced(fleet):
    hung = process_of(name := replicas_of(fleet)[0])
    hung.suspend()
    try:
        wait_until(lambda: len(set(replicas_of(fleet)) - {name}) == 3, 180)
        wait_until(lambda: not alive(hung))
    finally:
        if alive(hung):
            hung.kill()


def test_killing_redis_fails_no_request(fleet, world):
    def served():
        return fleet.http.get("/status").json()["requests"]

    start = served()
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(drive, fleet, zipf(fleet.ids, 600, seed=1))  # raises on any failure
        wait_until(lambda: served() > start + 50)
        world.redis.stop()
        traffic.result()
    drive(fleet, fleet.ids)
    fleet.wait_for_log("Redis is unreachable: requests are routed by a hash")
    world.redis.start()
    fleet.wait_for_log("routed by residency again")


def test_a_stop_ends_streams_in_their_protocol_and_leaves_no_process(fleet):
    processes = psutil.Process(fleet.process.pid).children(recursive=True)
    with fleet.http.stream("POST", "/generate", json=LONG) as reply:
        next(lines := reply.iter_lines())
        with engines_paused(fleet):
            fleet.process.send_signal(signal.SIGTERM)
            wait_until(lambda: fleet.http.get("/ready").status_code == 503)
            assert "shutting_down" in "".join(lines)
    assert fleet.process.wait(60) == 0
    wait_until(lambda: not any(map(alive, processes)))
    assert sum('"event": "Request"' in line and bool(json.loads(line)) for line in fleet.log().splitlines()) > 0


def test_a_replacement_does_not_undo_changes_to_the_adapters_of_the_command_line(world):
    source = shutil.copytree(world.adapter, world.root / "at-start")
    flags = [flag for id in ("pushed", "deleted", "kept") for flag in ("--adapter", f"{id}={source}")]
    with serve_fleet(world.model, 2, *flags) as server:
        server.add("pushed", variant(world.adapter, world.root / "newer", 1))
        server.http.delete("/admin/adapters/deleted").raise_for_status()
        for source_is_gone in False, True:
            if source_is_gone:
                shutil.rmtree(source)
            before = replicas_of(server)
            process_of(before[0]).kill()
            wait_until(lambda: set(replicas_of(server)) - set(before), 120)  # noqa: B023
            listed = server.http.get("/admin/adapters").json()["adapters"]
            assert {record["id"]: record["version"] for record in listed} == {"kept": 1, "pushed": 2}


def test_a_replacement_does_not_bring_old_keys_back(world, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(table("acme", "old"))
    with serve_fleet(world.model, 2, "--keys", keys) as server:
        keys.write_text(table("acme", "new"))
        hang_up(server)
        before = replicas_of(server)
        process_of(before[0]).kill()
        (replacement,) = wait_until(lambda: set(replicas_of(server)) - set(before), 300)
        replies = [server.http.get(f"{url_of(replacement)}/status", headers=bearer(key)) for key in ("old", "new")]
        assert [reply.status_code for reply in replies] == [401, 200]


def test_a_replacement_serves_the_same_base_after_its_branch_has_moved(world):
    repository = world.root / "hub" / "models--acme--base"
    first, later = (shutil.copytree(world.model, repository / "snapshots" / (digit * 40)) for digit in "01")
    config = json.loads((later / "config.json").read_text())
    (later / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1.0}))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first.name)
    with serve_fleet("acme/base", 2, env={"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}) as server:
        expected, before = server.generate(**SHORT, logprobs=True)["output_logprobs"], replicas_of(server)
        (repository / "refs" / "main").write_text(later.name)
        process_of(before[0]).kill()
        (new,) = wait_until(lambda: set(replicas_of(server)) - set(before), 120)
        found = server.http.post(f"{url_of(new)}/generate", json=SHORT | {"logprobs": True}).json()["output_logprobs"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_replica_that_cannot_start_says_why(world):
    with serve_fleet(world.model, 2, "--max-context", 100_000, wait=False) as server:
        assert server.http.get("/ready").json()["code"] == "not_ready"
        assert server.process.wait(120) == 1
        assert server.log().splitlines()[-1].startswith("Error: A replica cannot start: --max-context is 100000")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_the_start_leaves_no_process(world, sent):
    with serve_fleet(world.model, 2, wait=False) as server:
        server.wait_for_log("Loading")
        processes = psutil.Process(server.process.pid).children(recursive=True)
        (folder,) = {process.environ()["HOME"] for process in processes if process.name() == "raylet"}
        server.process.send_signal(sent)
        assert server.process.wait(60) == (0 if sent == signal.SIGINT else -sent)
        wait_until(lambda: not any(map(alive, processes)), 120)  # after SIGKILL, two agents of Ray take a minute
    if sent == signal.SIGKILL:
        assert folder.startswith("/tmp/loramux-ray-")
        shutil.rmtree(folder)
    assert not os.path.exists(folder)


CLUSTER = """
import sys
from loramux.app.fleet.launch import ray_session
with ray_session(None) as address:
    print(address, flush=True)
    sys.stdin.read()
"""


def test_a_fleet_of_split_models_joins_a_cluster_and_leaves_it_running(world):
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-clusters-token"}
    flags = "--tensor-parallel", 2, "--adapter", f"a={world.adapter}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        confined() as safe,
        subprocess.Popen([sys.executable, "-c", CLUSTER], env=os.environ | safe | token, **pipes) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with serve_fleet(world.model, 2, *flags, env=token | {"RAY_ADDRESS": address}) as server:
            assert server.generate(adapter_id="a", **SHORT)["usage"]["completion_tokens"] == 4
            actors = [process_of(name).parent() for name in replicas_of(server)]
            assert len(actors) == 2 and all(head.pid in [p.pid for p in actor.parents()] for actor in actors)
        assert server.process.returncode == 0
        wait_until(lambda: not any(actor.is_running() for actor in actors))
        assert head.poll() is None
