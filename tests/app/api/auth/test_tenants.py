"""What one key can learn of, or take from, another's. The keys are in tests/support/server/shared.py."""

import json
import shutil

import httpx
import pytest

from tests.support.server.serving import engine_paused, wait_until
from tests.support.server.shared import KEYS, key_of

SHORT = {"prompt": "x", "max_new_tokens": 1}


@pytest.fixture(scope="module")
def clients(server, world):
    for id in "acme/a", "acme/b", "acme2/a", "globex/a", "shared-a":
        server.add(id, world.root / id[-1])
    shutil.copytree(world.root / "a", world.root / "fallback/globex/unused")
    shutil.copytree(world.root / "b", world.root / "fallback/acme/b")
    with httpx.Client(base_url=server.url, trust_env=False) as http:

        def client(name):
            def call(method, path, body=None, headers=(), **more):
                headers = {"Authorization": f"Bearer {key_of(name)}", **dict(headers)}
                return http.request(method, path, json=body, headers=headers, **more)

            return call

        yield {name: client(name) for name in KEYS}
    for record in server.http.get("/admin/adapters").json()["adapters"]:
        if record["id"].startswith(("acme", "globex/", "shared-")):
            server.http.delete(f"/admin/adapters/{record['id']}")


def uses(id, base):
    """Every way to name an adapter."""
    path = f"/admin/adapters/{id}"
    yield from [
        ("GET", path),
        ("GET", f"{path}@1"),
        ("GET", f"{path}@9"),
        ("PUT", path, {"version": 1}),
        ("PUT", path, {"pinned": False}),
        ("DELETE", path),
        ("DELETE", path, None, {"If-Match": '"1"'}),
        ("POST", "/unload_lora_adapter", {"lora_name": id}),
        ("POST", "/v1/unload_lora_adapter", {"lora_name": id}),
        ("GET", f"/v1/models/{id}"),
    ]
    for name in id, f"{id}@1":
        yield "POST", "/generate", SHORT | {"adapter_id": name}
        yield "POST", "/generate", SHORT | {"adapters": [{"id": "acme/a"}, {"id": name, "weight": 0}]}
        yield "POST", "/generate", SHORT | {"adapters": [{"id": "acme/absent"}, {"id": name}]}
        yield "POST", "/generate", {"text": ["x", "y"], "lora_path": ["acme/a", name]}
        yield "POST", "/encode", {"text": "x", "lora_path": name}
        for named in {"model": name}, {"model": f"{base}:{name}"}, {"lora_path": name}:
            yield "POST", "/v1/chat/completions", named | {"messages": [{"role": "user", "content": "x"}]}
            yield "POST", "/v1/completions", named | {"prompt": "x"}
            yield "POST", "/v1/embeddings", named | {"input": "x"}
            yield "POST", "/tokenize", named | {"prompt": "x"}
            yield "POST", "/detokenize", named | {"tokens": [5]}
        for route in "/", "/generate", "/generate_stream", "/embed", "/tokenize":
            yield "POST", route, {"inputs": "x", "parameters": {"adapter_id": name}}


@pytest.mark.parametrize("foreign", ["globex/a", "acme2/a", "globex/unused"])
def test_anothers_adapter_gets_the_answers_of_one_that_does_not_exist(server, clients, foreign):
    base = server.http.get("/status").json()["model"]
    for theirs, absent in zip(uses(foreign, base), uses("acme/none", base), strict=True):
        got, expected = clients["acme"](*theirs), clients["acme"](*absent)
        assert expected.status_code in (404, 412), absent
        assert (got.status_code, got.text) == (expected.status_code, expected.text.replace("acme/none", foreign))
    registered = server.http.get(f"/admin/adapters/{foreign}").is_success
    assert registered == foreign.endswith("/a")


def test_an_id_outside_the_prefixes_cannot_be_registered(clients, world):
    files = [("files", (path.name, path.read_bytes())) for path in (world.root / "b").glob("adapter_*")]
    replies = [
        clients["acme"]("PUT", f"/admin/adapters/{id}", **how)
        for id in ("globex/a", "globex/absent")
        for how in ({"files": files}, {"body": {"source": "b"}})
    ]
    assert len({reply.text for reply in replies}) == 1 and replies[0].json()["code"] == "outside_prefixes"
    assert clients["acme"]("PUT", "/admin/adapters/acme/up", files=files, data={"pinned": "true"}).status_code == 403
    assert clients["acme"]("PUT", "/admin/adapters/acme/a", {"pinned": True}).status_code == 403
    assert clients["acme"]("PUT", "/admin/adapters/acme/up", files=files).status_code == 201
    assert clients["acme"]("DELETE", "/admin/adapters/acme/up").status_code == 204


def test_lists_hold_only_the_keys_own(server, clients):
    def listed(name, **query):
        page = clients[name]("GET", "/admin/adapters", params=query).json()
        return [record["id"] for record in page["adapters"]], page["next"]

    assert listed("acme") == listed("acme", prefix="a") == listed("acme", limit=2) == (["acme/a", "acme/b"], None)
    assert listed("acme", prefix="globex/") == listed("acme", cursor="acme/b") == ([], None)
    models = clients["acme-app"]("GET", "/v1/models").json()["data"]
    assert [model["id"] for model in models[1:]] == ["acme/a", "acme/b"]
    loaded = clients["acme"]("POST", "/load_lora_adapter", {"lora_name": "acme/b", "lora_path": "b"}).json()
    assert list(loaded["loaded_adapters"]) == ["acme/a", "acme/b"]
    assert listed("globex", limit=1) == (["globex/a"], "globex/a")
    assert listed("globex", limit=1, cursor="globex/a") == (["shared-a"], None)


def test_nothing_that_a_key_can_read_moves_when_another_uses_the_same_weights(server, clients):
    def view():
        paths = "/status", "/metrics", "/v1/models", "/admin/adapters", "/admin/adapters/acme/a"
        return [clients["acme"]("GET", path).text for path in paths]

    before = view()
    assert clients["globex"]("POST", "/generate", SHORT | {"adapter_id": "globex/a"}).is_success
    assert view() == before
    assert not any(word in text for text in before for word in ("globex", "tier", "residency"))
    tiers = [server.http.get(f"/admin/adapters/{id}").json()["tier"] for id in ("acme/a", "globex/a")]
    assert tiers == ["host", "device"], "each has a copy of its own, so not even the time of a load tells"
    assert clients["acme"]("POST", "/generate", SHORT).is_success
    assert json.loads(view()[0])["generated_tokens"] == json.loads(before[0])["generated_tokens"] + 1


def test_a_key_reads_only_its_own_sources(server, clients, world):
    own, other = world.root / "fallback/acme", world.root / "fallback/globex"
    shutil.copytree(world.root / "b", own / "real")
    (own / "linked").symlink_to(other / "unused")
    (own / "dangling").symlink_to(other / "absent")
    shutil.copytree(own / "real", own / "parts", ignore=shutil.ignore_patterns("*.safetensors"))
    (own / "parts/adapter_model.safetensors").symlink_to(other / "unused/adapter_model.safetensors")

    def put(source, name="acme"):
        return clients[name]("PUT", f"/admin/adapters/{name}/new", {"source": str(source)})

    outside = other / "unused", other / "absent", world.root / "a", "../globex/unused", "linked", "dangling", "parts"
    for source in *outside, "hf://acme2/repo", "hf://globex/repo":
        assert put(source).json()["code"] == "source_outside_roots", source
    for route in "/load_lora_adapter", "/v1/load_lora_adapter":
        assert clients["acme"]("POST", route, {"lora_name": "acme/new", "lora_path": "linked"}).status_code == 422
        assert clients["acme"]("POST", route, {"lora_name": "globex/a", "lora_path": "real"}).status_code == 403
    assert put(other / "unused", "globex").json()["code"] == "source_outside_roots"  # it has no roots
    assert "offline" in put("hf://acme/repo").json()["detail"].lower()
    assert put("real").status_code == 201

    for id, status in ("real", 200), ("linked", 422), ("dangling", 422), ("parts", 422):
        assert clients["acme"]("POST", "/generate", SHORT | {"adapter_id": f"acme/{id}"}).status_code == status
    asked_by_operator = server.http.post("/generate", json=SHORT | {"adapter_id": "acme/linked"})
    assert asked_by_operator.json()["code"] == "source_outside_roots"
    for id in "new", "real":
        assert clients["acme"]("DELETE", f"/admin/adapters/acme/{id}").is_success


@pytest.mark.parametrize("adapters", [(None, None), ("acme/a", "globex/a")])
def test_only_keys_of_one_tenant_share_cached_prefixes(server, clients, adapters):
    def cached(name, adapter, **more):
        body = SHORT | {"prompt": "A secret that is long enough to fill some pages.", "adapter_id": adapter} | more
        return clients[name]("POST", "/generate", body).json()["usage"]["cached_tokens"]

    ours, theirs = adapters
    assert cached("acme", ours) == 0
    assert cached("acme-app", ours) > 0
    assert [cached("globex", theirs, cache_salt=salt) for salt in (None, "acme", "acme:")] == [0, 0, 0]


def test_roles(clients):
    routes = ("POST", "/generate", SHORT), ("GET", "/status"), ("GET", "/admin/adapters"), ("GET", "/metrics")
    for name, allowed in ("acme-app", [1, 1, 0, 0]), ("acme", [1, 1, 1, 0]), ("prometheus", [0, 0, 0, 1]):
        assert [clients[name](*route).status_code for route in routes] == [200 if may else 403 for may in allowed]


def test_a_rate_holds_for_its_key_alone(clients):
    assert clients["one-request"]("POST", "/generate", SHORT).is_success
    refused = clients["one-request"]("POST", "/generate", SHORT)
    assert (refused.status_code, refused.json()["code"]) == (429, "rate_limited")
    assert 1 < int(refused.headers["retry-after"]) <= 60
    assert clients["one-request"]("DELETE", "/admin/adapters/x").status_code == 429
    assert clients["one-request"]("GET", "/status").is_success

    body = {"input_ids": [5] * 4, "max_new_tokens": 6, "ignore_eos": True}
    assert clients["one-token"]("POST", "/generate", body).is_success
    assert 540 < int(clients["one-token"]("POST", "/generate", body).headers["retry-after"]) <= 600
    assert clients["acme"]("POST", "/generate", SHORT).is_success


def test_a_keys_sequences_are_limited_and_come_back_when_its_client_leaves(server, clients):
    def held():
        return narrow("GET", "/status").json()["sequences"]

    narrow, body = clients["two-sequences"], json.dumps(SHORT | {"n": 2})
    assert narrow("POST", "/generate", SHORT | {"n": 3}).status_code == 400
    with engine_paused(server):
        with server.connect() as waiting:
            head = f"Authorization: Bearer {key_of('two-sequences')}\r\nContent-Length: {len(body)}"
            waiting.sendall(f"POST /generate HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            wait_until(lambda: held() == 2)
            assert narrow("POST", "/generate", SHORT).json()["code"] == "too_many_sequences"
        wait_until(lambda: held() == 0)  # though the engine has not yet seen the Cancel
    assert narrow("POST", "/generate", SHORT | {"n": 2}).is_success


def test_no_key_is_in_the_log_or_the_metrics(server, clients):
    assert clients["acme"]("POST", "/generate", SHORT).is_success
    assert server.http.get("/status", headers={"Authorization": f"Bearer {key_of('acme')}x"}).status_code == 401
    written = server.http.get("/metrics").text + server.log()
    assert 'caller="acme"' in written and "caller=acme" in written
    assert not [name for name in KEYS if key_of(name) in written]
