"""Pauses, aborts, resets and /server_info, on the routes' server."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from loramux.app.api.auth.access import OPERATOR
from loramux.app.api.protocols.control import MAX_ABORTED_ID, MAX_ABORTED_IDS
from loramux.app.api.serving.control import Controller
from loramux.app.common.errors import Problem
from tests.support.server.keys import bearer
from tests.support.server.routes import CHAT
from tests.support.server.serving import ADMIN_KEY, scrape, wait_until
from tests.support.server.trainers import (
    KEEP,
    await_sequences,
    call,
    freeze_midway,
    is_paused,
    pause_behind,
    pausing,
    status,
)

IDS = [0, 50, 60, 70]
GREEDY = {"temperature": 0, "ignore_eos": True}
SHORT = {"input_ids": IDS, "max_new_tokens": 6} | GREEDY


@pytest.fixture
def pool(server):
    with pausing(server) as pool:
        yield pool


@pytest.fixture
def policy(server):
    yield "control/policy"
    server.http.delete("/admin/adapters/control/policy")


def in_each_protocol(tokens, n=1):
    """By name: the path, the body, and what reads a reply's reasons, ids and logprobs for each choice."""

    def listed(reply):
        return reply if isinstance(reply, list) else [reply]

    def native(reply):
        return [(each["finish_reason"], each["output_ids"], each["output_logprobs"]) for each in listed(reply)]

    def completions(reply):
        return [(c["finish_reason"], c["token_ids"], c["logprobs"]["token_logprobs"]) for c in reply["choices"]]

    def chat(reply):
        return [(c["finish_reason"], c["token_ids"], c["logprobs"]["content"]) for c in reply["choices"]]

    def sglang(reply):
        parts = [(each["meta_info"], each["output_ids"]) for each in listed(reply)]
        return [(meta["finish_reason"]["type"], ids, meta["output_token_logprobs"]) for meta, ids in parts]

    own = {"max_new_tokens": tokens, "n": n} | GREEDY
    openai = {"max_tokens": tokens, "n": n, "return_token_ids": True, "logprobs": True} | GREEDY
    return {
        "native": ("/generate", own | {"input_ids": IDS, "logprobs": True}, native),
        "completions": ("/v1/completions", openai | {"prompt": IDS}, completions),
        "chat": ("/v1/chat/completions", openai | {"messages": CHAT}, chat),
        "tokens": ("/inference/v1/generate", {"token_ids": IDS, "sampling_params": openai | {"logprobs": 0}}, chat),
        "sglang": ("/generate", {"input_ids": IDS, "sampling_params": own, "return_logprob": True}, sglang),
    }


def test_a_kept_request_has_the_old_version_and_a_held_one_gets_the_push(server, world, pool, policy):
    server.http.put(f"/admin/adapters/{policy}", json={"source": str(world.root / "a"), "pinned": True})
    old = server.generate(adapter_id=policy, **SHORT)["adapter"]["version"]
    kept, paused = pause_behind(server, pool, SHORT | {"adapter_id": policy, "max_new_tokens": 12}, KEEP)
    assert paused.result() == {"status": "paused"}
    held = pool.submit(server.generate, adapter_id=policy, **SHORT)
    await_sequences(server, 2)
    steps = status(server)["steps"]
    pushed = call(server, "/skyrl/v1/load_lora_adapter", json={"lora_name": policy, "lora_path": str(world.root / "b")})
    assert pushed == {"status": "ok", "lora_name": policy, "version": old + 1}
    assert call(server, "/tokenize", json={"model": policy, "prompt": "Hi"})["count"] == 3
    assert (status(server)["steps"], kept.done(), held.done()) == (steps, False, False)
    assert scrape(server)("loramux_paused") == 1 and server.http.get("/ready").is_success

    assert call(server, "/resume") == {"status": "resumed"} and not is_paused(server)
    assert [(each.result()["adapter"]["version"], each.result()["output_ids"]) for each in (kept, held)] == [
        (old, world.greedy("a", IDS, 12)),
        (old + 1, world.greedy("b", IDS, 6)),
    ]


@pytest.mark.parametrize(
    ("pause", "resume", "reason"),
    [
        ("/pause?mode=wait", "/resume", "length"),
        ("/pause?wait_for_inflight_requests=true", "/resume", "length"),
        ("/pause", "/resume", "abort"),
        ("/pause_generation", "/continue_generation", "abort"),
        ("/areal_pause_generation", "/areal_continue_generation", "abort"),
    ],
)
def test_a_pause_returns_once_the_open_requests_have_ended_and_holds_the_next(server, pool, pause, resume, reason):
    begun, paused = pause_behind(server, pool, SHORT | {"max_new_tokens": 30}, pause)
    paused.result()
    assert status(server)["sequences"] == 0
    assert begun.result()["finish_reason"] == reason
    held = pool.submit(server.generate, **SHORT)
    await_sequences(server, 1)
    call(server, pause)  # which spares those that are held
    assert status(server)["sequences"] == 1
    call(server, resume)
    assert held.result()["finish_reason"] == "length"


def test_a_pause_that_waits_lets_the_requests_of_an_earlier_one_finish(server, pool):
    kept, paused = pause_behind(server, pool, SHORT, KEEP)
    paused.result()
    call(server, "/pause?mode=wait")
    assert kept.result()["finish_reason"] == "length" and is_paused(server)


@pytest.mark.parametrize("protocol", in_each_protocol(1))
def test_an_aborted_choice_has_the_tokens_so_far(server, pool, protocol):
    path, body, read = in_each_protocol(4)[protocol]
    [(_, start, _)] = read(call(server, path, json=body))
    path, body, read = in_each_protocol(480, n=512)[protocol]
    reply = pool.submit(call, server, path, json=body)
    wait_until(lambda: status(server)["sequences"])
    freeze_midway(server)
    before = status(server)
    assert call(server, "/abort_requests") == {"status": "aborted", "aborted": before["sequences"]}
    choices = read(reply.result())
    aborted = [ids for reason, ids, _ in choices if reason == "abort"]
    assert (len(aborted), sum(map(bool, aborted))) == (before["sequences"], before["running"])
    assert all(ids[:4] == start[: len(ids)] and len(logprobs) == len(ids) for _, ids, logprobs in choices)
    assert status(server)["used_pages"] == 0


def test_held_requests_are_aborted_in_their_protocols_or_with_an_error(server, pool):
    call(server, KEEP)
    protocols = in_each_protocol(5).values()
    whole = [pool.submit(call, server, path, json=body) for path, body, _ in protocols]
    streams = [pool.submit(server.http.post, path, json=body | {"stream": True}) for path, body, _ in protocols]
    without_a_reason = [
        pool.submit(server.http.post, path, json=body)
        for path, body in [
            ("/generate", {"inputs": "Hi"}),
            ("/v1/embeddings", {"input": "Hi"}),
            ("/v1/responses", {"model": "a", "input": "Hi"}),
            ("/v1/messages", {"model": "a", "messages": CHAT, "max_tokens": 5}),
            ("/generate", SHORT | {"prompt_logprobs": True}),
        ]
    ]
    await_sequences(server, 15)
    assert call(server, "/abort_request", json={"abort_all": True})["aborted"] == 15
    for (_, _, read), reply, stream in zip(protocols, whole, streams, strict=True):
        assert read(reply.result()) == [("abort", [], [])]
        assert stream.result().text.count('"abort"') == 1 and stream.result().text.endswith("data: [DONE]\n\n")
    for reply in without_a_reason:
        assert reply.result().status_code == 503 and "aborted" in reply.result().text


def test_an_abort_by_id_ends_only_what_it_names_and_what_the_key_sent(server, pool):
    call(server, KEEP)
    mine, other = bearer("acme-app"), bearer("acme")
    completion, params = {"prompt": IDS, "max_tokens": 2} | GREEDY, {"max_new_tokens": 2} | GREEDY
    replies = [
        pool.submit(call, server, path, json=body, headers=mine | headers)
        for path, body, headers in [
            ("/generate", SHORT, {"X-Request-Id": "by-header"}),
            ("/v1/completions", completion | {"request_id": "by-field"}, {}),
            ("/v1/completions", completion | {"request_id": "spared"}, {}),
            ("/generate", {"input_ids": [IDS, IDS], "rid": ["first", "second"], "sampling_params": params}, {}),
            ("/generate", {"input_ids": [IDS, IDS], "rid": "batch", "sampling_params": params}, {}),
        ]
    ]
    await_sequences(server, 7)
    named = {"request_ids": ["by-header", "cmpl-by-field", "batch_0", "unknown"]}
    assert call(server, "/abort_requests", json=named, headers=other)["aborted"] == 0
    assert call(server, "/abort_requests", json=named, headers=mine)["aborted"] == 3
    assert call(server, "/abort_request", json={"rid": "second"})["aborted"] == 1  # by the operator
    assert replies[0].result()["finish_reason"] == replies[1].result()["choices"][0]["finish_reason"] == "abort"
    call(server, "/resume")
    assert replies[2].result()["choices"][0]["finish_reason"] == "length"
    reasons = [each["meta_info"]["finish_reason"]["type"] for reply in replies[3:] for each in reply.result()]
    assert reasons == ["length", "abort", "abort", "length"]


def test_an_abort_does_not_copy_an_open_requests_id_for_each_choice():
    """With an id as long as a body, that would stall every stream for a minute."""
    controller, long_id = Controller(None), "x" * 2**23
    requests = [SimpleNamespace(id=id, sequences=64) for id in (long_id, "short")]
    with controller.track(SimpleNamespace(id="header", requests=requests, caller=OPERATOR)):
        tracemalloc.start()
        try:
            aborted = controller.abort(OPERATOR, ["short_70", "short_3", "short_", "header_5"])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert aborted == 2 and peak < len(long_id)


def test_a_stream_is_aborted_by_the_id_of_its_events(server, pool):
    body = in_each_protocol(480, n=512)["completions"][1] | {"stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = filter(None, stream.iter_lines())
        id = json.loads(next(lines).removeprefix("data: "))["id"]
        assert call(server, "/abort_requests", json={"request_ids": [id]})["aborted"]
        *events, done = lines
    assert done == "data: [DONE]" and any('"finish_reason":"abort"' in event for event in events)


def test_a_wait_for_host_memory_times_out_only_if_it_met_no_pause():
    controller, request = Controller(SimpleNamespace(send=lambda command: None)), SimpleNamespace(aborted=False)
    controller.paused, tries = True, []

    async def lease():
        tries.append(controller.paused)
        if len(tries) == 3:
            controller.resume()
        raise Problem("host_memory_busy", "The adapter waited too long.")

    with pytest.raises(Problem):
        asyncio.run(controller.outlast_pauses(request, lease))
    assert tries == [True, True, True, False]


def test_a_held_request_whose_client_leaves_gives_up_its_place(server, pool):
    call(server, KEEP)
    body = json.dumps(SHORT).encode()
    with server.connect() as connection:
        head = f"POST /generate HTTP/1.1\r\nAuthorization: Bearer {ADMIN_KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        await_sequences(server, 1)
    await_sequences(server, 0)


@pytest.mark.parametrize(
    ("method", "path", "body", "empties"),
    [
        ("POST", "/reset_prefix_cache", None, True),
        ("GET", "/flush_cache", None, True),
        ("POST", "/pause?mode=keep", None, True),
        ("POST", "/pause_generation", {"mode": "retract"}, True),
        ("POST", "/pause_generation", {"mode": "in_place"}, False),
        ("POST", KEEP, None, False),
    ],
)
def test_what_empties_the_prefix_cache(server, pool, method, path, body, empties):
    def cached():
        return server.generate(input_ids=list(range(100, 140)), max_new_tokens=1)["usage"]["cached_tokens"]

    cached()
    assert cached() == 32
    server.http.request(method, path, json=body).raise_for_status()
    call(server, "/resume")
    assert cached() == (0 if empties else 32)


@pytest.mark.parametrize("key", ["acme-app", "acme"])
def test_only_an_admin_key_that_sees_all_ids_acts_on_the_whole_server(server, pool, key):
    for path in "/pause", "/continue_generation", "/reset_prefix_cache", "/flush_cache", "/abort_requests":
        reply = server.http.post(path, headers=bearer(key))
        assert reply.status_code == 403 and "all ids" in reply.json()["error"]["message"], path
    assert server.http.post("/abort_request", json={"abort_all": True}, headers=bearer(key)).status_code == 403
    assert server.http.get("/is_paused", headers=bearer(key)).json() == {"is_paused": False}


def test_bad_calls_name_their_cause_and_pause_nothing(server, pool):
    for path, body, cause in [
        ("/pause?mode=freeze", None, "mode"),
        ("/pause?clear_cache=perhaps", None, "clear_cache"),
        ("/pause_generation", {"mode": "keep"}, "mode"),
        ("/abort_requests", {"request_id": "one"}, "request_id"),
        ("/abort_requests", {"request_ids": ["x"] * (MAX_ABORTED_IDS + 1)}, str(MAX_ABORTED_IDS)),
        ("/abort_requests", {"request_ids": ["x" * (MAX_ABORTED_ID + 1)]}, str(MAX_ABORTED_ID)),
        ("/abort_request", {"rid": "x" * (MAX_ABORTED_ID + 1)}, str(MAX_ABORTED_ID)),
        ("/abort_request", {}, "rid"),
        ("/skyrl/v1/load_lora_adapter", {"lora_name": "x", "in_memory": True}, "in_memory"),
        ("/skyrl/v1/load_lora_adapter", {"lora_name": "x"}, "lora_path"),
    ]:
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"], path
    assert not is_paused(server)


@pytest.mark.parametrize("path", ["/load_lora_adapter", "/v1/load_lora_adapter", "/skyrl/v1/load_lora_adapter"])
def test_a_folder_that_is_not_all_there_yet_is_404_until_it_is(server, world, policy, path):
    folder = world.root / f"late{path.count('/')}{len(path)}"
    body = {"lora_name": policy, "lora_path": str(folder)}
    assert server.http.post(path, json=body).status_code == 404
    folder.mkdir()
    for name in "adapter_config.json", "adapter_model.safetensors":
        assert server.http.post(path, json=body).status_code == 404
        (folder / name).write_bytes((world.root / "a" / name).read_bytes())
    assert server.http.post(path, json=body).status_code == 200
    assert server.http.post(path, json=body | {"lora_path": "/outside/the/roots"}).status_code == 422


def test_server_info_agrees_with_what_the_server_does_and_has_no_secret(server, world):
    reply = server.http.get("/server_info?config_format=json", headers=bearer("acme-app"))
    config, own = reply.json()["vllm_config"], status(server)
    model = config["model_config"]
    assert (model["model"], model["max_model_len"]) == (own["model"], own["max_context"])
    assert (model["dtype"], model["logprobs_mode"]) == ("torch.float32", "raw_logprobs")
    assert config["cache_config"]["num_gpu_blocks"] == own["pages"]
    assert (config["lora_config"], config["weight_transfer_config"]) == ({"max_lora_rank": 1024, "max_loras": 16}, None)
    for more, expected in (0, 200), (1, 400):
        body = {"prompt": IDS, "max_tokens": 1, "logprobs": model["max_logprobs"] + more}
        assert server.http.post("/v1/completions", json=body).status_code == expected
    text = reply.text.replace(own["model"], "")
    assert not [secret for secret in ("key", "/", "redis") if secret in text]
    assert json.loads(server.http.get("/server_info").json()["vllm_config"]) == config
    assert server.http.get("/get_world_size").json() == {"world_size": 1}
    versions = server.http.get("/version").json()
    assert versions["version"].endswith(f"+loramux.{versions['loramux']}")
