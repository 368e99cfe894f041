"""What holds in every protocol."""

import json
import random
import shutil
import sys
from collections import Counter

import jsonschema
import msgspec
import pytest

from loramux.app.api.protocols import tokenize
from loramux.app.api.protocols.openai import chat, completions, embeddings
from loramux.app.api.protocols.sglang import routes
from loramux.app.api.protocols.shared import conversation
from loramux.app.api.protocols.tgi import bodies
from tests.support.server.odd_values import ODD_VALUES

MESSAGE = {"role": "user", "content": "x"}
CHAT = {"messages": [MESSAGE], "max_tokens": 2}
PLACES = [  # a route, a struct, and a body in which fields of that struct are added
    ("/v1/chat/completions", chat.ChatBody, lambda odd: CHAT | odd),
    ("/v1/chat/completions", conversation.Message, lambda odd: CHAT | {"messages": [MESSAGE | odd]}),
    ("/v1/completions", completions.CompletionBody, lambda odd: {"prompt": "x", "max_tokens": 2, "logprobs": 1} | odd),
    ("/v1/embeddings", embeddings.EmbeddingBody, lambda odd: {"input": "x"} | odd),
    ("/", bodies.Parameters, lambda odd: {"inputs": "x" * 508, "parameters": {"details": True} | odd}),
    ("/encode", routes.EncodeBody, lambda odd: {"text": "x"} | odd),
    ("/tokenize", tokenize.TokenizeBody, lambda odd: {"prompt": "x"} | odd),
    ("/detokenize", tokenize.DetokenizeBody, lambda odd: {"tokens": [5]} | odd),
]


@pytest.mark.parametrize(("path", "struct", "place"), PLACES, ids=[struct.__name__ for _, struct, _ in PLACES])
def test_odd_values_get_a_reply_that_the_schema_allows(server, path, struct, place):
    schema, rng, statuses = server.http.get("/schema").json(), random.Random(0), set()
    responses = schema["paths"][path]["post"]["responses"]
    for _ in range(60):
        body = place({rng.choice(struct.__struct_fields__): rng.choice(ODD_VALUES)})
        reply = server.http.post(path, json=body)
        assert reply.status_code < 500, (body, reply.text)
        statuses.add(reply.status_code)
        if reply.headers["content-type"] == "application/json":
            allowed = responses.get(str(reply.status_code), responses["default"])["content"]["application/json"]
            jsonschema.Draft202012Validator(allowed["schema"] | {"components": schema["components"]}).validate(
                reply.json()
            )
    assert 200 in statuses and len(statuses) > 1


def test_no_two_bodies_share_a_name_in_the_schema():
    def below(struct):
        return {struct}.union(*map(below, struct.__subclasses__()))

    ours = (struct for struct in below(msgspec.Struct) if struct.__module__.startswith("loramux.app.api"))
    declared = (each for each in ours if getattr(sys.modules[each.__module__], each.__name__, None) is each)
    names = Counter(struct.__name__ for struct in declared)  # Litestar and the ingress derive others as they run
    assert "ChatBody" in names and [name for name, count in names.items() if count > 1] == []


def test_sglang_and_tgi_keep_their_own_defaults(server, world):
    folder = shutil.copytree(world.root / "a", world.root / "terse")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "top_k": 1, "do_sample": True}))
    server.add("terse", folder)
    greedy = world.greedy("a", [5], 3)
    assert server.generate(input_ids=[5], adapter_id="terse", ignore_eos=True)["output_ids"] == greedy
    sampled = server.generate(
        input_ids=[5], lora_path="terse", sampling_params={"ignore_eos": True, "sampling_seed": 0}
    )
    assert len(sampled["output_ids"]) == 128 and sampled["output_ids"][:3] != greedy
    parameters = {"adapter_id": "terse", "ignore_eos_token": True, "details": True}
    assert server.generate(inputs="x" * 500, parameters=parameters)["details"]["generated_tokens"] == 11
    server.http.delete("/admin/adapters/terse")
