"""Adapters that sentence-transformers saved, against its `encode()`."""

import json
import re
import shutil

import openai
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    CNN,
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
)

from tests.support.adapters.sentences import TEXTS, encoded, save_sentence_model

PROMPTS = {"prompts": {"query": "Ask: ", "passage": "Read: "}, "default_prompt_name": "query"}
STRUCTURED = "{% for m in messages %}[{{ m.role }}]{{ m.content[0]['text'] }}</s>{% endfor %}"


def activated():
    kinds = torch.nn.GELU, torch.nn.SiLU, torch.nn.Sigmoid, torch.nn.ReLU, torch.nn.Identity
    return [Dense(64, 64, activation_function=kind(), use_residual=True) for kind in kinds]


SAVED = {
    "mean": {"modules": lambda: [Pooling(64, "mean")]},
    "last": {"modules": lambda: [Pooling(64, "lasttoken"), Normalize()], "transformer": {"max_seq_length": 40}},
    "dense": {"modules": lambda: [Pooling(64, "mean"), Dense(64, 16), Normalize()], "truncate_dim": 8, **PROMPTS},
    "layers": {
        "modules": lambda: [
            Pooling(64, "mean_sqrt_len_tokens", include_prompt=False),
            *activated(),
            Normalize(),
            Dropout(),
            Dense(64, 24, bias=False, use_residual=True),
            LayerNorm(24),
        ],
        **PROMPTS,
    },
    "chat": {
        "modules": lambda: [Pooling(64, "lasttoken")],
        "template": "the base's",
        "transformer": {"max_seq_length": 60, "processing_kwargs": {"chat_template": {"add_generation_prompt": True}}},
        **PROMPTS,
    },
    "structured": {"modules": lambda: [Pooling(64, "mean", include_prompt=False)], "template": STRUCTURED, **PROMPTS},
}


@pytest.fixture
def folder(world, server, request):
    yield world.root / re.sub(r"\W", "-", request.node.name)
    server.http.delete("/admin/adapters/sentences")


def embed(client, model="sentences", **fields):
    reply = client.embeddings.create(model=model, input=TEXTS, extra_body=fields)
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("kind", SAVED)
def test_the_vector_is_encodes(server, client, world, folder, kind):
    oracle = save_sentence_model(world.model, folder, **SAVED[kind])
    server.add("sentences", folder)
    expected = encoded(oracle)
    assert embed(client) == expected
    assert [
        each["embedding"] for each in server.http.post("/encode", json={"text": TEXTS, "lora_path": "sentences"}).json()
    ] == expected
    body = {"inputs": TEXTS[0], "parameters": {"adapter_id": "sentences"}}
    assert server.http.post("/embed", json=body).json()["embeddings"] == expected[0]
    assert embed(client, prompt_name="document") == encoded(oracle, prompt_name="document")
    assert embed(client, normalize=True) == encoded(oracle, normalize_embeddings=True)
    assert embed(client, normalize=True, dimensions=4) == encoded(oracle, normalize_embeddings=True, truncate_dim=4)
    oracle.max_seq_length = 30
    assert embed(client, truncate_prompt_tokens=30) == encoded(oracle)
    oracle.disable_adapters()
    assert embed(client, truncate_prompt_tokens=30) != encoded(oracle)


def test_messages_are_encoded_as_the_library_encodes_them(server, client, world, folder):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": TEXTS[2]}]
    oracle = save_sentence_model(world.model, folder, **SAVED["chat"])
    server.add("sentences", folder)
    reply = server.http.post("/v1/embeddings", json={"model": "sentences", "messages": [chat, chat[:1]]}).json()
    expected = [pytest.approx(vector.tolist(), abs=2e-4) for vector in oracle.encode([chat, chat[:1]])]
    assert [item["embedding"] for item in reply["data"]] == expected


def test_a_request_may_choose_among_the_prompts_and_dimensions(server, client, world, folder):
    oracle = save_sentence_model(world.model, folder, **SAVED["dense"])
    files = [("files", (str(path.relative_to(folder)), path.read_bytes())) for path in folder.rglob("*.*")]
    assert server.http.put("/admin/adapters/sentences", files=files).is_success
    assert embed(client, prompt_name="passage") == encoded(oracle, prompt_name="passage") != encoded(oracle)
    for model, fields, named in [
        ("sentences", {"prompt_name": "answer"}, "passage"),
        ("sentences", {"dimensions": 17}, "16"),
        ("a", {"prompt_name": "query"}, "none"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            embed(client, model, **fields)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_the_files_of_older_releases_give_the_same_vector(server, client, world, folder):
    save_sentence_model(
        world.model, folder, lambda: [Pooling(64, "mean"), Dense(64, 16).to(torch.bfloat16), Normalize()], "the base's"
    )
    older = "sentence_transformers.models."
    edit(folder / "modules.json", lambda all: [each | {"type": older + each["type"].split(".")[-1]} for each in all])
    edit(folder / "sentence_bert_config.json", lambda _: {"max_seq_length": 20, "do_lower_case": False})
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    edit(folder / "1_Pooling/config.json", lambda _: pooling)
    shutil.rmtree(folder / "3_Normalize")
    server.add("sentences", folder)
    assert embed(client) == encoded(SentenceTransformer(str(folder), device="cpu", local_files_only=True))


def test_what_is_not_run_is_refused_by_name(server, world, folder):
    def refusal():
        reply = server.http.put("/admin/adapters/sentences", json={"source": str(folder)})
        assert reply.status_code == 422
        return reply.json()["detail"]

    save_sentence_model(world.model, folder, lambda: [CNN(64, 64, [1]), Pooling(64)])
    assert "CNN" in refusal()
    shutil.rmtree(folder)
    save_sentence_model(world.model, folder, **SAVED["dense"])
    for name, change, named in [
        ("modules.json", lambda all: [*all, {"path": "4_Own", "type": "custom_st.Normalize"}], "custom_st.Normalize"),
        ("modules.json", lambda all: [*all, {"path": "4_Dense", "type": all[2]["type"]}], "4_Dense/config.json"),
        ("1_Pooling/config.json", lambda all: all | {"pooling_mode": ["mean", "max"]}, "mean with max"),
        ("2_Dense/config.json", lambda all: all | {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", lambda all: all | {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", lambda all: all | {"out_features": 17}, "(17, 64)"),
        ("sentence_bert_config.json", lambda all: all | {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", lambda all: all | {"config_kwargs": {"is_causal": False}}, "config_kwargs"),
        ("config_sentence_transformers.json", lambda all: all | {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ]:
        before = (folder / name).read_bytes()
        edit(folder / name, change)
        assert named in refusal()
        (folder / name).write_bytes(before)
