import re

import httpx
import pytest

from tests.support.server.serving import scrape, wait_until
from tests.support.server.shared import API_KEY


def line_of(server, reply):
    return server.wait_for_log(rf".*Request .*request_id={re.escape(reply.headers['x-request-id'])}\b.*")[0]


def test_metrics_agree_with_the_replies(server, world):
    server.add("counted", world.root / "b")
    before = scrape(server)
    body = {"prompt": "a prompt that fills a page or two of the cache", "max_new_tokens": 5, "ignore_eos": True}
    replies = [server.generate(**body, adapter_id="counted"), *server.generate(**body, adapter_id="counted@1", n=2)]
    server.generate(**body, adapters=[{"id": "a"}, {"id": "b"}])
    for id, extra in ("counted", {"max_new_tokens": 10**6}), ('made "up"\n', {}), ("absent", {}):
        assert server.http.post("/generate", json=body | {"adapter_id": id} | extra).is_client_error
    after = scrape(server)

    for metric, field in ("prompt", "prompt"), ("cached", "cached"), ("generated", "completion"):
        expected = sum(reply["usage"][f"{field}_tokens"] for reply in replies)
        assert after(f"loramux_{metric}_tokens_total", caller="admin", adapter="counted") == expected > 0
    for name in "first_token", "token", "request":
        assert after(f"loramux_{name}_seconds_count", adapter="counted") == 2
    for adapter, outcome, count in [
        ("counted", "ok", 2),
        ("counted", "prompt_too_long", 1),
        ("(mix)", "ok", 1),
        ("(unknown)", "adapter_not_found", 1),
        ("(unknown)", "invalid_adapter_id", 1),
    ]:
        labels = {"adapter": adapter, "outcome": outcome}
        assert after("loramux_requests_total", **labels) - before("loramux_requests_total", **labels) == count
    assert not re.search("made.*up|absent", str([sample.labels for sample in after.samples]))
    for tier in "device", "host":
        loads, evictions = (after(f"loramux_adapter_{name}_total", tier=tier) for name in ("loads", "evictions"))
        assert loads - evictions == after("loramux_adapters", tier=tier) > 0
    [info] = [sample.labels for sample in after.samples if sample.name == "vllm:lora_requests_info"]
    assert "counted" in info["running_lora_adapters"].split(",")
    assert int(info["max_lora"]) > len(info["running_lora_adapters"].split(","))
    assert after("loramux_store_reachable") == 1
    server.http.delete("/admin/adapters/counted")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", {"prompt": "x"}),
        ("/generate", {"text": "x"}),
        ("/", {"inputs": "x", "parameters": {"max_new_tokens": 1}}),
        ("/v1/completions", {"prompt": "x"}),
        ("/v1/embeddings", {"input": "x"}),
        ("/encode", {"text": "x"}),
        ("/tokenize", {"prompt": "x"}),
    ],
)
def test_a_request_counts_even_if_its_body_is_refused(server, route, body):
    def ended():
        return server.http.get("/status").json()["requests"]

    before = ended()
    assert server.http.post(route, json=body | {"misspelt": 1}).is_client_error
    assert server.http.post("/v1/load_lora_adapter", json={}).is_client_error
    assert ended() == before + 1


def test_an_open_request_is_counted_as_it_goes_and_only_once(server):
    def generated():
        return scrape(server)("loramux_generated_tokens_total", adapter="(base)")

    before, status = generated(), server.http.get("/status").json()
    body = {"prompt": "x", "n": 64, "max_new_tokens": 500, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/generate", json=body) as reply:
        lines = reply.iter_lines()
        next(lines)
        during = scrape(server)
        assert generated() > before
        assert during("vllm:num_requests_running") + during("vllm:num_requests_waiting") == 64
        assert 0 < during("vllm:kv_cache_usage_perc") < 1
    line = line_of(server, reply)
    assert "outcome=client_gone" in line
    logged = int(re.search(r"generated_tokens=(\d+)", line)[1])
    assert generated() - before == logged
    assert server.http.get("/status").json()["generated_tokens"] - status["generated_tokens"] == logged
    wait_until(lambda: not server.http.get("/status").json()["sequences"])


def test_metrics_need_the_admin_key(server):
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401
    assert server.http.get("/metrics", headers={"Authorization": f"Bearer {API_KEY}"}).status_code == 403


def test_a_request_is_logged_under_its_id_without_its_prompt_or_key(server):
    body = {"prompt": "confidential", "adapter_id": "a", "max_new_tokens": 3, "ignore_eos": True}
    headers = {"X-Request-Id": "trace-7", "Authorization": f"Bearer {API_KEY}"}
    reply = server.http.post(f"/generate?key={API_KEY}", json=body, headers=headers)
    assert reply.headers["x-request-id"] == "trace-7"
    expected = f"route=/generate status=200 outcome=ok caller=api adapters=['a@1'] reply_id={reply.json()['id']}"
    assert {*expected.split(), "generated_tokens=3"} <= set(line_of(server, reply).split())

    reply = server.http.post("/generate", json=body | {"adapter_id": "\x1b[2J"}, headers={"X-Request-Id": "a b"})
    assert len(reply.headers["x-request-id"]) == 32
    assert r"adapters=['\x1b[2J']" in line_of(server, reply)
    assert "outcome=no_such_route" in line_of(server, server.http.get(f"/{API_KEY}"))
    assert not re.search(f"confidential|{API_KEY}|\x1b", server.log())
