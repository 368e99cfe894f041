"""Schemathesis against every route: no 500, and no reply outside the schema.

FUZZ=50 runs so many examples a route, with new seeds.
"""

import os
import zlib
from collections import defaultdict

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.adapters.heads import make_classifier

FUZZ = int(os.environ.get("FUZZ", 0))
UNHURRIED = {"deadline": None, "database": None, "phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]
CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 2}
TGI = {"inputs": "x", "parameters": {"max_new_tokens": 2, "details": True}}
SCORER, ENTITIES = {"model": "fuzzed/reward"}, {"inputs": "x", "parameters": {"adapter_id": "fuzzed/tags"}}
WORKING = {  # Generated bodies seldom pass the rules that span fields, so each is also tried in parts, on top of these.
    "/": [TGI],
    "/admin/adapters/{id}": [{"source": ""}, {"version": 1}],
    "/classify": [SCORER | {"input": "x"}, SCORER | {"messages": CHAT["messages"]}, ENTITIES],
    "/classify_batch": [ENTITIES | {"inputs": ["x"]}],
    "/pooling": [{"input": "x"}, {"model": "fuzzed/tags", "input": "x"}],
    "/v1/rerank": [SCORER | {"query": "x", "documents": ["y"]}],
    "/v1/score": [SCORER | {"queries": "x", "documents": "y"}],
    "/detokenize": [{"tokens": [5]}],
    "/embed": [{"inputs": "x"}],
    "/encode": [{"text": "x"}],
    "/generate": [{"prompt": "x", "max_new_tokens": 2}, {"text": "x", "sampling_params": {"max_new_tokens": 2}}, TGI],
    "/generate_stream": [TGI],
    "/inference/v1/generate": [{"token_ids": [5], "sampling_params": {"max_tokens": 2, "logprobs": 1}}],
    "/tokenize": [{"prompt": "x"}, {"inputs": "x"}],
    "/v1/chat/completions": [CHAT],
    "/v1/completions": [{"prompt": "x", "max_tokens": 2}],
    "/v1/messages": [CHAT, CHAT | {"stream": True}],
    "/v1/messages/count_tokens": [CHAT],
    "/v1/responses": [{"input": "x", "max_output_tokens": 2}, {"input": "x", "max_output_tokens": 2, "stream": True}],
    "/v1/responses/input_tokens": [{"input": "x"}],
    "/v1/embeddings": [{"input": "x"}],
}
WORKING |= {f"/v1{path}": WORKING[path] for path in ("/tokenize", "/detokenize")}


@pytest.fixture(scope="module")
def api(server, world):
    api = schemathesis.openapi.from_dict(server.http.get("/schema").json())
    api.config.update(base_url=server.url)
    server.add("fuzz/a", world.root / "a")
    for name, task in ("reward", "SEQ_CLS"), ("tags", "TOKEN_CLS"):
        make_classifier(world.model, world.root / "fuzzed" / name, task, labels=1)
        server.add(f"fuzzed/{name}", world.root / "fuzzed" / name)
    yield api
    for record in server.http.get("/admin/adapters?prefix=fuzz&limit=1000").json()["adapters"]:
        server.http.delete(f"/admin/adapters/{record['id']}")


@pytest.fixture(scope="module")
def session(server):
    with requests.Session() as session:
        session.trust_env, session.max_redirects = False, 0
        session.headers["Authorization"] = server.http.headers["authorization"]
        yield session


def confine(case, world):
    """Sources are the tests' own files, and only ids under fuzz/ change. The server's hub is offline as well."""

    def choose(value, *options):
        return options[zlib.crc32(ascii(value).encode()) % len(options)]

    def own(id):
        return choose(id, "fuzz/a", "fuzz/a", f"fuzz/{id}")

    if case.path.startswith("/admin") and "id" in (case.path_parameters or {}):
        case.path_parameters["id"] = own(str(case.path_parameters["id"]).replace("..", "."))
    if isinstance(case.body, dict) and (case.path.startswith("/admin") or case.path.endswith("_lora_adapter")):
        for name, value in case.body.items():
            if isinstance(value, str) and name in ("source", "lora_path"):
                case.body[name] = str(world.root / choose(value, "a", "b", "model", "absent"))
            elif isinstance(value, str) and name == "lora_name":
                case.body[name] = own(value)


def fuzz(operation, mode, send):
    @settings(max_examples=FUZZ or 2, derandomize=not FUZZ, **UNHURRIED)
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        send(case)
        if isinstance(generated := case.body, dict):
            for working in WORKING.get(case.path, []):
                for field in [{}, *({name: value} for name, value in generated.items())]:
                    case.body = working | field
                    send(case)

    run()


@pytest.mark.soak
def test_generated_requests(api, world, session):
    statuses = defaultdict(set)

    def send(case):
        confine(case, world)
        response = case.call(session=session, timeout=120)
        if "pause" in case.path:
            session.post(f"{api.config.base_url}/resume").raise_for_status()
        case.validate_response(response, checks=CHECKS)
        if case.path != "/metrics":  # which counts the failures that other tests cause
            assert b"internal_error" not in response.content  # in a stream, after its 200
        statuses[case.path].add(response.status_code)

    operations = [result.ok() for result in api.get_all_operations()]
    for operation in operations:
        fuzz(operation, GenerationMode.POSITIVE, send)
        if operation.body or operation.query:
            fuzz(operation, GenerationMode.NEGATIVE, send)
    assert len(operations) > 30
    assert [path for path in WORKING if 200 not in statuses[path]] == []


def test_a_new_id_gets_a_reply_that_the_schema_has(api, world, session):
    case = api["/admin/adapters/{id}"]["PUT"].Case(
        path_parameters={"id": "fuzz/new"}, body={"source": str(world.root / "a")}, media_type="application/json"
    )
    assert case.call_and_validate(session=session, checks=CHECKS).status_code == 201


def test_the_pages_that_would_load_outside_scripts_do_not_exist(server):
    for page in "swagger", "redoc", "elements", "rapidoc", "scalar", "oauth2-redirect.html", "openapi.yaml":
        reply = server.http.get(f"/schema/{page}")
        assert (reply.status_code, reply.json()["code"]) == (404, "no_such_route"), page
