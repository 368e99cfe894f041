"""Embeddings in each protocol, against PEFT's last hidden states."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch


@torch.no_grad()
def expected(world, name, text, mean=False, dimensions=None, normalize=True):
    ids = world.tokenizer.encode(text) if isinstance(text, str) else text
    states = world.oracle(name)(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0]
    vector = (states.mean(0) if mean else states[-1])[:dimensions]
    return pytest.approx((vector / vector.norm() if normalize else vector).tolist(), abs=1e-4)


@pytest.mark.parametrize("format", [openai.omit, "float"], ids=["base64", "float"])
def test_each_input_gets_its_vector(client, world, format):
    texts = ["Hello", "é" * 30]
    reply = client.embeddings.create(model="a", input=texts, encoding_format=format)
    assert [(item.index, item.embedding) for item in reply.data] == [
        (n, expected(world, "a", text)) for n, text in enumerate(texts)
    ]
    assert (reply.usage.prompt_tokens, reply.adapter) == (67, {"id": "a", "version": 1})


def test_pooling_dimensions_and_normalizing_are_the_requests(client, world):
    def embed(**extra):
        return client.embeddings.create(model="b", input=[5, 6, 7], extra_body=extra).data[0].embedding

    assert embed(pooling="mean", dimensions=8) == expected(world, "b", [5, 6, 7], mean=True, dimensions=8)
    assert embed(normalize=False) == expected(world, "b", [5, 6, 7], normalize=False)
    assert embed(truncate_prompt_tokens=2) == expected(world, "b", [5, 6])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"dimensions": 65}, "64"),
        ({"input": []}, "empty"),
        ({"truncate_prompt_tokens": 0}, "is 0"),
        ({"input": "x" * 600}, "512"),
    ],
)
def test_errors_are_the_clients_own(client, body, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.embeddings.create(model="a", input="x", extra_body=body)


def test_sglang_and_lorax_get_the_same_vectors(server, world):
    replies = server.http.post("/encode", json={"text": ["x", "y"], "lora_path": ["a", None]}).json()
    assert [reply["embedding"] for reply in replies] == [expected(world, "a", "x"), expected(world, None, "y")]
    reply = server.http.post("/embed", json={"inputs": "x", "parameters": {"adapter_id": "b"}}).json()
    assert reply == {"embeddings": expected(world, "b", "x")}


def test_a_batch_runs_on_the_one_version_that_it_reports(server, world):
    vectors = [expected(world, name, "x") for name in "ba"]
    server.add("updated", world.root / "a")
    slow = {"model": "updated", "input": ["x" * 4000] * 32, "truncate_prompt_tokens": 2}  # to tokenize, not to run
    with ThreadPoolExecutor(1) as pool:
        updates = pool.submit(lambda: [server.add("updated", world.root / name) for name in "baba"])
        while True:
            reply = server.http.post("/v1/embeddings", json=slow).json()
            assert [item["embedding"] for item in reply["data"]] == [vectors[reply["adapter"]["version"] % 2]] * 32
            if updates.done():
                break
    assert updates.result()[-1]["version"] == 5
    server.http.delete("/admin/adapters/updated")
