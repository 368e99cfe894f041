"""Bad input gets a 4xx that names its cause, and harms nothing."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import decoders

from loramux.app.api.http.body import json_shape
from loramux.app.api.protocols.control import RESETS
from loramux.app.api.protocols.native import GenerateBody
from loramux.app.api.protocols.sglang.bodies import SGLangBody, SGLangSamplingParams
from loramux.app.fleet.control_state import CHANGES
from tests.support.models.tiny import VOCAB, make_adapter, make_model, make_tokenizer
from tests.support.server.odd_values import ODD_VALUES
from tests.support.server.serving import scrape, wait_until
from tests.support.server.shared import API_KEY

X = {"prompt": "x"}
REFUSALS = [
    (b"", 400, "malformed_json", "empty"),
    (b'{"prompt": "x"', 400, "malformed_json", "truncated"),
    (b"{'prompt': 'x'}", 400, "malformed_json", "'prompt'"),
    (b'{"prompt": "\xff"}', 400, "malformed_json", "UTF-8"),
    (b"\xff\xfe{", 400, "malformed_json", "not UTF-8"),
    (b'{"prompt": "\\ud800 and more"}', 400, "malformed_json", "ud800"),
    (b'{"prompt": "x", "temperature": NaN}', 400, "malformed_json", '"temperature": NaN'),
    (b'{"prompt": "x", "top_p": -Infinity}', 400, "malformed_json", '"top_p": -Infinity'),
    (b'{"prompt": "x", "temperature": 1e999}', 400, "invalid_request", "temperature"),
    (b'{"json_schema": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "json_too_deep", "--max-json-depth"),
    (b" " * (5 << 20), 413, "body_too_large", "--max-body-bytes"),
    ([], 400, "invalid_request", "object"),
    ({}, 400, "invalid_request", "exactly one"),
    (X | {"input_ids": [1]}, 400, "invalid_request", "exactly one"),
    (X | {"adapter": "a"}, 400, "invalid_request", "`adapter`"),
    (X | {"lora_path": "a"}, 400, "invalid_request", "`lora_path`"),
    (X | {"k" * 100_000: 1}, 400, "invalid_request", "unknown field"),
    (X | {"adapter_id": "nobody"}, 404, "adapter_not_found", "nobody"),
    (X | {"adapter_id": ""}, 400, "invalid_adapter_id", "id"),
    (X | {"adapter_id": "a@9"}, 404, "version_not_found", "9"),
    (X | {"adapter_id": "a", "adapters": [{"id": "b"}]}, 400, "invalid_request", "not both"),
    (X | {"adapters": []}, 400, "invalid_request", "adapters"),
    (X | {"adapters": [{"id": "a"}] * 17}, 400, "invalid_request", "--max-mixed-adapters"),
    (X | {"adapters": [{"id": "a"}, {"id": "alora"}]}, 422, "adapters_do_not_mix", "invocation"),
    ({"prompt": "x" * 512}, 422, "prompt_too_long", "512"),
    ({"prompt": "word " * 700_000}, 422, "prompt_too_long", "512"),
    ({"input_ids": [5] * 500, "max_new_tokens": 13}, 422, "prompt_too_long", "max_new_tokens"),
    (X | {"min_new_tokens": 600}, 422, "prompt_too_long", "min_new_tokens"),
    ({"input_ids": []}, 400, "invalid_request", "no tokens"),
    ({"input_ids": [5, VOCAB]}, 400, "invalid_request", str(VOCAB)),
    ({"input_ids": [-1], "adapter_id": "a"}, 400, "invalid_request", "-1"),
    ({"input_ids": [10**30]}, 400, "invalid_request", "token id"),
    ({"messages": []}, 400, "invalid_request", "messages"),
    ({"messages": [{"role": "user"}]}, 400, "invalid_request", "content"),
    (X | {"stop": [""]}, 400, "invalid_request", "stop"),
    (X | {"stop": ["s"] * 33}, 400, "invalid_request", "--max-stop-strings"),
    (X | {"stop_token_ids": [VOCAB]}, 400, "invalid_request", "stop_token_ids"),
    (X | {"logit_bias": {VOCAB: 1}}, 400, "invalid_request", "logit_bias"),
    (X | {"logit_bias": {"word": 1}}, 400, "invalid_request", "logit_bias"),
    (X | {"top_logprobs": 21}, 400, "invalid_request", "--max-top-logprobs"),
    (X | {"n": 10**9}, 400, "invalid_request", "--max-choices"),
    (X | {"min_new_tokens": 3, "max_new_tokens": 2}, 400, "invalid_request", "min_new_tokens"),
    *(
        (X | {field: -3}, 400, "invalid_request", field)
        for field in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens", "n", "seed")
    ),
]


@pytest.mark.parametrize(("body", "status", "code", "named"), REFUSALS, ids=lambda value: str(value)[:30])
def test_a_refusal_names_its_cause(server, body, status, code, named):
    reply = server.http.post("/generate", content=body if isinstance(body, bytes) else json.dumps(body))
    problem = reply.json()
    assert (reply.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert reply.headers["content-type"] == "application/problem+json"
    assert named in problem["detail"]
    assert len(problem["detail"]) < 500


def test_a_body_without_a_length_is_bounded_too(server):
    assert server.http.post("/generate", content=(b" " * (1 << 20) for _ in range(5))).status_code == 413


def test_a_body_saved_on_windows_reads_like_a_clean_one(server):
    body = {"prompt": '[{"\\' * 100, "max_new_tokens": 3, "adapter_id": None, "temperature": None}
    saved = json.dumps(body, indent=2).replace("\n", "\r\n")
    marked, wide = (server.http.post("/generate", content=saved.encode(each)) for each in ("utf-8-sig", "utf-16"))
    assert marked.json()["output_ids"] == server.generate(**body)["output_ids"]
    assert wide.status_code == 400 and "not UTF-8" in wide.json()["detail"]


def test_the_shape_ignores_what_is_in_strings():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices('[]{}"\\a', k=6))
        if not depth:
            return text
        items = [value(depth - 1), value(rng.randrange(depth))]
        return items if rng.random() < 0.5 else dict(zip((text, "k"), items, strict=True))

    def containers(made):
        items = made.values() if isinstance(made, dict) else made
        return 0 if isinstance(made, str) else 1 + sum(map(containers, items))

    for depth in [*range(7)] * 30:
        made = value(depth)
        assert json_shape(json.dumps(made).encode()) == (depth, containers(made))


@pytest.mark.soak
def test_odd_values_never_give_a_500_or_harm_a_neighbour(server, world):
    rng, statuses = random.Random(0), set()
    steady = {"prompt": "steady", "adapter_id": "b", "max_new_tokens": 200, "ignore_eos": True}

    def odd(struct):
        return {field: rng.choice(ODD_VALUES) for field in rng.sample(struct.__struct_fields__, 1)}

    short = {"max_new_tokens": 2, "temperature": 1}
    bodies = [X | short | odd(GenerateBody) for _ in range(400)]
    bodies += [{"text": "x", "sampling_params": short | odd(SGLangSamplingParams)} for _ in range(200)]
    bodies += [{"text": "x", "sampling_params": short, "return_logprob": True} | odd(SGLangBody) for _ in range(150)]
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(server.generate, **steady)
        for body in bodies:
            reply = server.http.post("/generate", json=body)
            assert reply.status_code < 500 and '"error":{"title' not in reply.text, (body, reply.text)
            statuses.add(reply.status_code)
    assert statuses >= {200, 400}
    assert neighbour.result()["output_ids"] == world.greedy("b", world.tokenizer.encode("steady"), 200)
    wait_until(lambda: not server.http.get("/status").json()["sequences"])


def test_a_tokenizer_that_panics_fails_only_its_own_requests(server, world):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Strip("z", 1, 1)  # of a lone z, it strips more than there is
    tokenizer.save_pretrained(folder := shutil.copytree(world.root / "a", world.root / "panics"))
    server.add("panics", folder)
    z = tokenizer.convert_tokens_to_ids("z")
    steady = {"input_ids": [5], "max_new_tokens": 60, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/generate", json=steady) as neighbour:
        for body in {"prompt": "x", "logit_bias": {z: 100}}, {"prompt": "z"}:
            reply = server.http.post("/generate", json=body | {"adapter_id": "panics"}, timeout=20)
            assert reply.status_code == 500
        events = [json.loads(line[6:]) for line in neighbour.iter_lines() if line.startswith("data: {")]
    assert [id for event in events for id in event["output_ids"]] == world.greedy(None, [5], 60)
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    assert scrape(server)("loramux_requests_total", adapter="panics", outcome="internal_error") == 2
    server.http.delete("/admin/adapters/panics")


def test_an_adapter_for_another_base_is_refused(server, world):
    other = make_adapter(make_model(world.root / "wide", hidden_size=96), world.root / "for-wide")
    reply = server.http.put("/admin/adapters/wide", json={"source": str(other)})
    assert (reply.status_code, reply.json()["code"]) == (422, "adapter_refused")
    assert "base model" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nowhere", 404), ("GET", "/generate", 405), ("GET", "/admin/adapters?limit=x", 400)],
)
def test_routing_errors_are_problem_details(server, method, path, status):
    reply = server.http.request(method, path)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert reply.json()["code"]


def test_every_route_but_the_probes_needs_its_key(server):
    def status(method, path, key):
        return server.http.request(method, path, headers={"Authorization": key and f"bearer {key}"}).status_code

    paths = server.http.get("/schema").json()["paths"]
    routes = [(method, path.replace("{id}", "a")) for path in paths for method in paths[path]]
    assert len(routes) >= 10
    whole_server = CHANGES | RESETS | {"/abort_requests"}  # which aborts all if it has no body
    for method, path in [*routes, ("get", "/schema"), ("get", f"{server.url}//admin//adapters/")]:
        if path in ("/health", "/ready", "/health_generate"):
            assert status(method, path, "") == 200
            continue
        assert (status(method, path, ""), status(method, path, "wrong")) == (401, 401), path
        closed = any(word in path for word in ("admin", "lora", "metrics")) or path in whole_server
        assert (status(method, path, API_KEY) == 403) == closed, path


def test_probes_answer_head(server):
    assert [server.http.head(path).status_code for path in ("/health", "/ready")] == [200, 200]


def test_the_schema_has_the_fields_and_no_loose_reference(server):
    schema = server.http.get("/schema").json()
    components = schema["components"]["schemas"]
    assert {"adapter_id", "top_p", "stream"} <= set(components["GenerateBody"]["properties"])
    references = json.dumps(schema).split('"#/components/schemas/')[1:]
    assert {reference.partition('"')[0] for reference in references} <= set(components)


@pytest.mark.parametrize("url", ["/generate?adapter_id=a", "/generate?x=1&lora_path=a", "/v1/completions?model=a"])
def test_an_adapter_in_the_query_never_means_the_base(server, url):
    reply = server.http.post(url, json={"prompt": "x"})
    assert reply.status_code == 400
    assert "in the JSON body" in reply.text
    assert server.http.post("/generate?api-version=1", json={"prompt": "x", "max_new_tokens": 1}).status_code == 200
