"""What a fleet's ingress learns from the routes' own declarations."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import httpx
import pytest

from loramux.app.api.protocols.declared import DeclaredRoutes
from loramux.app.api.protocols.openai.chat import ChatBody, translate
from loramux.app.api.protocols.shared.target import read_target
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings
from loramux.app.fleet.ingress import Ingress

SETTINGS = Settings(engine=EngineSettings(model_folder=""), model="", served_model_name="base", max_mixed_adapters=2)
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def routes():
    return DeclaredRoutes(SETTINGS)


@pytest.mark.parametrize(
    ("path", "body", "ids"),
    [
        ("/generate", {"adapter_id": "x@2", "prompt": "Hi"}, ["x"]),
        ("/generate", {"adapters": [{"id": "y", "weight": 2}, {"id": "x@1"}]}, ["x", "y"]),
        ("/generate", {"input_ids": [[1], [2], [3]], "lora_path": [None, "x", "y"]}, ["x"]),
        ("/generate", {"inputs": "Hi", "parameters": {"adapter_id": "x", "merged_adapters": None}}, ["x"]),
        ("/", {"inputs": "Hi", "parameters": {"adapter_id": "x", "max_new_tokens": 3}}, ["x"]),
        ("/embed", {"inputs": "Hi", "parameters": {"adapter_id": "x"}}, ["x"]),
        ("/encode", {"text": "Hi", "lora_path": "x"}, ["x"]),
        ("/v1/chat/completions/", CHAT | {"model": "x"}, ["x"]),
        ("/v1/completions", {"model": "base:x"}, ["x"]),
        ("/v1/responses", {"model": "x", "input": "Hi"}, ["x"]),
        ("/v1/messages", CHAT | {"model": "x", "metadata": {"user_id": "u"}}, ["x"]),
        ("/v1/messages/count_tokens", CHAT | {"model": "x"}, ["x"]),
        ("/inference/v1/generate", {"model": "x@2", "token_ids": [5], "sampling_params": {"n": 2}}, ["x"]),
        ("/v1/embeddings", {"model": "base", "lora_path": "x"}, ["x"]),
        ("/classify", {"model": "x", "messages": [CHAT["messages"]]}, ["x"]),
        ("/classify", {"inputs": "Hi", "parameters": {"adapter_id": "x"}, "stream": False}, ["x"]),
        ("/classify_batch", {"inputs": ["Hi"], "parameters": {"adapter_id": "x"}}, ["x"]),
        ("/pooling", {"model": "x", "input": [5]}, ["x"]),
        ("/score", {"model": "x", "text_1": "Hi", "text_2": ["Ho"]}, ["x"]),
        ("/v2/rerank", {"model": "x@2", "query": "Hi", "documents": [{"text": "Ho"}]}, ["x"]),
        ("/tokenize", {"model": "x", "prompt": "Hi"}, ["x"]),
        ("/tokenize", {"inputs": "Hi", "parameters": {"adapter_id": "x"}}, ["x"]),
        ("/load_lora_adapter", {"lora_name": "x", "lora_path": "/a/folder"}, ["x"]),
        ("/v1/unload_lora_adapter", {"lora_name": "x", "lora_path": "y"}, ["x"]),
        ("/v1/completions", {"model": "x@prod", "user": "u"}, ["x"]),
        ("/v1/completions", {"model": "base"}, []),
        ("/v1/completions", {"model": "y", "lora_path": "x"}, []),
        ("/generate", {"model": "x"}, []),
        ("/generate", {"parameters": {"adapter_id": "__base_model__"}}, []),
        ("/generate", {"adapters": [{"id": "x"}] * 3}, []),
        ("/generate", {"adapter_id": "not an id"}, []),
        ("/generate", {"adapter_id": 7}, []),
        ("/generate", [], []),
        ("/nowhere", {"model": "x"}, []),
    ],
)
def test_every_protocol_names_its_adapter(routes, path, body, ids):
    assert routes.adapter_ids("POST", path, json.dumps(body).encode()) == ids


def test_paths_name_adapters_and_bad_bodies_name_none(routes):
    assert routes.adapter_ids("GET", "/admin/adapters/acme/x@3", b"") == ["acme/x"]
    assert routes.takes_uploads("PUT", "/admin/adapters/x") and not routes.takes_uploads("POST", "/generate")
    assert routes.adapter_ids("POST", "/generate", bytearray(b'\xef\xbb\xbf{"adapter_id": "x"}')) == ["x"]
    for body in b"", b"{", b'{"adapter_id": "\xff"}', b'{"prompt":' + b"[" * 100_000:
        assert routes.adapter_ids("POST", "/generate", body) == []


def test_a_body_that_can_name_an_adapter_declares_how(routes):
    handlers = [handler for route in routes.app.routes for handler in route.route_handlers]
    bodies = {body for handler in handlers for body in handler.opt.get("takes", ())}
    assert len(bodies) > 10
    for body in bodies:
        fields = set(getattr(body, "__struct_fields__", ()))
        if fields & {"model", "adapter_id", "lora_name", "parameters"}:
            assert hasattr(body, "target") and set(body.TARGET_FIELDS) <= fields, body


def test_the_ingress_reads_what_the_translation_gives():
    content = json.dumps(CHAT | {"model": "x@2", "user": 7}).encode()
    request = translate(ChatBody(**json.loads(content) | {"messages": []}), SETTINGS)
    expected = {"adapters": [("x@2", 1.0)], "user": "7"}
    assert read_target(content, [ChatBody], "base") == expected == {key: getattr(request, key) for key in expected}


def test_the_rest_of_a_large_body_is_not_decoded(routes):
    large = [[]] * 200_000
    for body in {"messages": large, "adapter_id": "x"}, {"parameters": {"grammar": large, "adapter_id": "x"}}:
        content = json.dumps(body).encode()
        tracemalloc.start()
        try:
            assert routes.adapter_ids("POST", "/generate", content) == ["x"]
            assert tracemalloc.get_traced_memory()[1] < 5 * len(content)  # decoded, it takes 16 times its bytes
        finally:
            tracemalloc.stop()


def test_the_ingress_words_its_own_errors_in_the_protocol_of_the_route():
    async def ask(*paths):
        transport = httpx.ASGITransport(Ingress(SETTINGS, SimpleNamespace(deployed=False), None))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return [await http.post(path, json={}) for path in paths]

    native, chat, tgi = replies = asyncio.run(ask("/generate", "/v1/chat/completions", "/generate_stream"))
    assert {(reply.status_code, reply.headers["retry-after"]) for reply in replies} == {(503, "1")}
    assert (native.headers["content-type"], native.json()["code"]) == ("application/problem+json", "not_ready")
    assert (chat.headers["content-type"], chat.json()["error"]["code"]) == ("application/json", "not_ready")
    assert tgi.json()["error_type"] == "generation"
