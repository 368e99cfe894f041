"""Classifiers, reward models and rerankers that their real trainers trained, through the real server."""

import base64
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer, pipeline
from typer.testing import CliRunner

from loramux.app.cli.main import app
from loramux.app.common.messages import Pooling
from tests.support.adapters.heads import logits_of, make_classifier, make_value_model
from tests.support.adapters.trained_heads import (
    PAIR_TEMPLATE,
    TEXTS,
    cross_encoder,
    train_classifier,
    train_cross_encoder,
    train_reward_model,
)
from tests.support.engine.constraints import oracle_embedding
from tests.support.models.families import make_family
from tests.support.models.tiny import EOS, VOCAB, load_oracle, make_adapter, make_tokenizer, perturb
from tests.support.server.batch_files import read_results, request_line
from tests.support.server.serving import ADMIN_KEY, engine_paused, scrape, serve, wait_until
from tests.support.server.shared import API_KEY, key_of
from tests.support.server.trainers import KEEP, call, pausing

TOPICS, TAGS = ["billing", "delivery", "other"], ["O", "B-pet", "I-pet"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
QUERY = "Why do cats purr?"
DOCUMENTS = ["They are content.", "é", "Far longer than the longest that these rerankers take. " * 3, "Ends</s>"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
YES_NO = 90, 80
GREEDY = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
CLASSIFIERS = {
    "topics": ("SEQ_CLS", TOPICS, lambda n, ids: n % 3),
    "several": ("SEQ_CLS", TOPICS, lambda n, ids: [float(n % 2), 1.0, 0.0]),
    "stars": ("SEQ_CLS", ["stars"], lambda n, ids: float(n)),
    "tags": ("TOKEN_CLS", TAGS, lambda n, ids: [id % 3 for id in ids]),
}
ENCODERS = {
    "joined": {"prompts": {"ask": "Ask: "}, "default_prompt_name": "ask", "max_length": 61},
    "entails": {"labels": 3, "template": PAIR_TEMPLATE},
    "yes-no": {
        "token_ids": YES_NO,
        "template": PAIR_TEMPLATE,
        "prompts": {"web": "Search", "law": "Cite"},
        "default_prompt_name": "web",
        "activation_fn": torch.nn.Identity(),
    },
}


@pytest.fixture(scope="module")
def trained(world, server, model_folder):
    """The models as their trainers hold them. Each is registered as heads/NAME."""
    root, base = world.root / "heads", model_folder  # the same weights, and a tokenizer that trainers can pad with
    models = {name: train_classifier(base, root / name, *recipe) for name, recipe in CLASSIFIERS.items()}
    models |= {name: train_cross_encoder(base, root / name, **options) for name, options in ENCODERS.items()}
    models |= {"reward": train_reward_model(base, root / "reward"), "value": make_value_model(base, root / "value")}
    for name in models:
        server.add(f"heads/{name}", root / name)
    yield models
    for record in server.http.get("/admin/adapters?prefix=heads/").json()["adapters"]:
        server.http.delete(f"/admin/adapters/{record['id']}")


@pytest.fixture(scope="module")
def ask(server, trained):
    def ask(path, name, **body):
        reply = server.http.post(path, json={"model": f"heads/{name}"} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return ask


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-3)


def column(reply, field):
    return np.array([item[field] for item in reply["data"]])


def test_each_kind_gives_its_trainers_scores_in_a_batch_that_generates(server, world, trained, ask):
    ids = world.tokenizer.encode(TEXTS[2])
    logits = {name: logits_of(trained[name], ids) for name in (*CLASSIFIERS, "reward")}
    cases = [
        ("/classify", "topics", {"input": TEXTS[2]}, "probs", [logits["topics"].softmax(0)]),
        ("/classify", "several", {"input": ids}, "probs", [logits["several"].sigmoid()]),
        ("/classify", "stars", {"input": [ids]}, "probs", [logits["stars"]]),
        ("/classify", "reward", {"input": [TEXTS[2]], "use_activation": False}, "probs", [logits["reward"]]),
        ("/pooling", "tags", {"input": TEXTS[2]}, "data", [logits["tags"].softmax(1)]),
        ("/pooling", "value", {"input": ids}, "data", [trained["value"](ids)]),
        ("/classify", "entails", {"query": QUERY, "input": "é"}, "probs", trained["entails"].predict(PAIRS[1:2])),
        ("/v1/score", "joined", {"queries": QUERY, "items": "é"}, "score", trained["joined"].predict(PAIRS[1:2])),
        ("/score", "yes-no", {"text_1": QUERY, "text_2": "é"}, "score", trained["yes-no"].predict(PAIRS[1:2])),
    ]
    for path, name, body, *_ in cases:  # loads their tokenizers, so that the engine stands still only briefly
        ask(path, name, cache_salt="first", **body)
    with ThreadPoolExecutor(16) as threads:
        with engine_paused(server):  # so that it finds them all at once
            writers = [threads.submit(server.generate, input_ids=ids, adapter_id=id, **GREEDY) for id in "ab"]
            replies = [threads.submit(ask, path, name, **body) for path, name, body, *_ in cases]
            gauges = "loramux_sequences_waiting", "loramux_sequences_running"
            wait_until(lambda: sum(map(scrape(server), gauges)) >= len(cases) + 2 or any(r.done() for r in replies))
        for reply, (_, name, _, field, expected) in zip(replies, cases, strict=True):
            assert column(reply.result(), field) == close(np.stack(expected)), name
        assert [each.result()["output_ids"] for each in writers] == [world.greedy(id, ids, 12) for id in "ab"]
    for name in CLASSIFIERS:  # the training has moved more than the head
        with trained[name].disable_adapter():
            assert (logits_of(trained[name], ids) - logits[name]).abs().max() > 0.05


def test_classify_has_vllms_shape_and_the_folders_labels(server, world, trained, ask):
    reply = ask("/classify", "topics", input=TEXTS)
    logits = [logits_of(trained["topics"], ids) for ids in world.tokenizer(TEXTS)["input_ids"]]
    assert [(each["index"], each["label"], each["num_classes"]) for each in reply["data"]] == [
        (n, TOPICS[each.argmax()], 3) for n, each in enumerate(logits)
    ]
    assert (reply["object"], reply["model"], reply["adapter"]["id"]) == ("list", "heads/topics", "heads/topics")
    assert reply["usage"]["total_tokens"] == sum(map(len, world.tokenizer(TEXTS)["input_ids"]))
    assert reply["labels"] == TOPICS
    assert column(ask("/pooling", "topics", input=TEXTS), "data") == close(column(reply, "probs"))
    head = {"kind": "sequence", "labels": TOPICS, "activation": "softmax", "pad_token_id": EOS}
    assert server.http.get("/admin/adapters/heads/topics").json()["head"] == head


@pytest.mark.parametrize("ids", [[5, 6, EOS], [5, EOS, 6, EOS, EOS], [EOS, EOS], [5] * 20 + [EOS] * 30], ids=len)
def test_the_pooled_token_is_transformers_where_the_pad_token_is_the_eos(trained, ask, ids):
    assert trained["reward"].config.pad_token_id == EOS
    expected = logits_of(trained["reward"], ids)
    assert column(ask("/classify", "reward", input=ids), "probs") == close([expected.sigmoid()])
    assert column(ask("/classify", "value", input=ids), "probs") == close(trained["value"](ids)[-1:])


def test_a_batchs_lines_get_their_trainers_scores(server, world, trained, tmp_path):
    pairs = {"model": "heads/joined", "query": QUERY, "documents": DOCUMENTS}
    bodies = dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pairs)
    bodies["/v1/score"] = {"model": "heads/joined", "queries": QUERY, "items": DOCUMENTS}
    bodies["/classify"] = {"model": "heads/topics", "input": TEXTS[2]}
    (tmp_path / "in").write_text("\n".join(request_line(url, body, url) for url, body in bodies.items()))
    arguments = "batch", tmp_path / "in", tmp_path / "out", "--url", server.url, "--api-key", API_KEY
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    *ranked, scored, classified = (result["response"]["body"] for result in read_results(tmp_path / "out"))
    expected = trained["joined"].predict(PAIRS)
    for reply in ranked:
        scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
        assert np.array([scores[n] for n in range(len(PAIRS))]) == close(expected)
    assert column(scored, "score") == close(expected)
    logits = logits_of(trained["topics"], world.tokenizer.encode(TEXTS[2]))
    assert column(classified, "probs") == close([logits.softmax(0)])


def test_messages_and_truncation(world, trained, ask, client):
    def rewards(**body):
        return column(ask("/classify", "reward", use_activation=False, **body), "probs")

    def expected(*prompts):
        return close(torch.stack([logits_of(trained["reward"], ids) for ids in prompts]))

    def ids(messages, **options):
        return world.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    assert rewards(messages=CHAT) == expected(ids(CHAT))
    assert rewards(messages=[CHAT, CHAT[:1]]) == expected(ids(CHAT), ids(CHAT[:1]))
    assert rewards(messages=CHAT, add_generation_prompt=True) == expected(ids(CHAT, add_generation_prompt=True))
    assert rewards(messages=CHAT, truncate_prompt_tokens=9, truncation_side="left") == expected(ids(CHAT)[-9:])
    assert rewards(input="x" * 9999, truncate_prompt_tokens=-1) == expected(world.tokenizer.encode("x" * 511))
    assert rewards(input="Hi", add_special_tokens=False) == expected(world.tokenizer.encode("Hi")[1:])
    embedded = client.post("/embeddings", cast_to=object, body={"model": "a", "messages": CHAT, "normalize": False})
    last = Pooling(len(ids(CHAT)) - 1, len(ids(CHAT)))
    assert column(embedded, "embedding") == close([oracle_embedding(world.oracle("a"), ids(CHAT), last)])
    assert column(ask("/pooling", "", model="a", messages=CHAT, use_activation=False), "data") == close(
        column(embedded, "embedding")
    )


def test_pooling_gives_the_steps_of_a_process_reward(world, trained, ask):
    ids = world.tokenizer.encode("One.\nTwo.\nThree.\n")
    steps = logits_of(trained["tags"], ids)[torch.tensor(ids) == ids[-1]]
    asked = {"input": ids, "step_tag_id": ids[-1], "use_activation": False}
    assert len(steps) == 3 and column(ask("/pooling", "tags", **asked), "data") == close([steps])
    [encoded] = column(ask("/pooling", "tags", encoding_format="base64", **asked), "data")
    assert np.frombuffer(base64.b64decode(encoded), "<f4") == close(steps.flatten())


def test_lorax_entities_are_the_pipelines(server, world, trained):
    find = pipeline("token-classification", trained["tags"], tokenizer=world.tokenizer, aggregation_strategy="simple")
    expected = [
        [(e["entity_group"], e["start"], e["end"], text[e["start"] : e["end"]], close(e["score"])) for e in find(text)]
        for text in TEXTS
    ]

    def entities(path, inputs):
        return server.http.post(path, json={"inputs": inputs, "parameters": {"adapter_id": "heads/tags"}}).json()

    def listed(found):
        return [(e["entity_group"], e["start"], e["end"], e["word"], e["score"]) for e in found]

    assert len(expected[2]) > 2 and listed(entities("/classify", TEXTS[2])) == expected[2]
    assert list(map(listed, entities("/classify_batch", TEXTS))) == expected


@pytest.mark.parametrize("name", ["joined", "yes-no"])
def test_rerankers_rank_as_their_library_does(world, trained, ask, name):
    model = trained[name]
    expected = model.rank(QUERY, DOCUMENTS)
    for path in "/v1/rerank", "/v2/rerank", "/rerank":
        results = ask(path, name, query=QUERY, documents=[{"text": DOCUMENTS[0], "id": 7}, *DOCUMENTS[1:]])["results"]
        assert [(each["index"], each["document"]["text"], each["relevance_score"]) for each in results] == [
            (each["corpus_id"], DOCUMENTS[each["corpus_id"]], close(each["score"])) for each in expected
        ]
    best = ask("/v1/rerank", name, query=QUERY, documents=DOCUMENTS, top_n=2, return_documents=False)["results"]
    assert [sorted(each) for each in best] == [["index", "relevance_score"]] * 2

    def scores(queries, documents, **body):
        return column(ask("/v1/score", name, queries=queries, documents=documents, **body), "score")

    long = [(DOCUMENTS[2], "Short"), (DOCUMENTS[2], DOCUMENTS[2][:99]), (DOCUMENTS[2][:99], DOCUMENTS[2])]
    assert scores(*zip(*long, strict=True)) == close(model.predict(long))
    assert scores(QUERY, DOCUMENTS, instruction="Cite") == close(model.predict(PAIRS, prompt="Cite"))
    assert scores(QUERY, DOCUMENTS, use_activation=False) == close(model.predict(PAIRS, activation_fn=lambda x: x))
    cut = {"max_tokens_per_query": 3, "max_tokens_per_doc": 8}
    assert scores(QUERY, DOCUMENTS[2], **cut) == close(model.predict([(QUERY[:3], DOCUMENTS[2][:8])]))
    loaded = CrossEncoder(str(world.root / "heads" / name), device="cpu", local_files_only=True)
    assert scores(QUERY, DOCUMENTS[:3]) == close(loaded.predict(PAIRS[:3], batch_size=1))


def test_a_plain_classifier_ranks_pairs_as_its_tokenizer_joins_them(server, world, ask):
    folder = world.root / "heads" / "framed"
    model = make_classifier(world.model, folder, labels=1)
    make_tokenizer().save_pretrained(folder)
    settings = json.loads((folder / "tokenizer.json").read_text())
    start, *_ = settings["post_processor"]["single"]
    settings["post_processor"]["pair"][1:1] = [start, start]
    settings["post_processor"]["pair"] = [start, *settings["post_processor"]["pair"], start]
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    server.add("heads/framed", folder)
    tokenizer, query = AutoTokenizer.from_pretrained(folder), "A query of several pages. " * 4
    assert tokenizer("a", "b")["input_ids"].count(0) == 4

    def expected(**options):
        pairs = tokenizer([query] * len(DOCUMENTS), DOCUMENTS, **options)["input_ids"]
        return close([logits_of(model, ids).sigmoid().item() for ids in pairs])

    reply = ask("/v1/score", "framed", data_1=query, data_2=DOCUMENTS, cache_salt="shared prefix")
    assert column(reply, "score") == expected()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * 96
    query_ids, *documents = tokenizer([query, *DOCUMENTS], add_special_tokens=False)["input_ids"]
    for most in 40, 41:
        reply = ask("/v1/score", "framed", data_1=query_ids, data_2=documents, truncate_prompt_tokens=most)
        assert column(reply, "score") == expected(truncation=True, max_length=most)


def test_a_rerankers_template_and_the_tokens_yes_and_no_make_a_reranker(server, world, ask):
    folder, tokenizer = world.root / "heads" / "asked", make_tokenizer()
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.chat_template = "{{ instruction }}" + PAIR_TEMPLATE
    model = load_oracle(world.model)
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"]))
    perturb(model, 0)
    model.save_pretrained(folder, save_embedding_layers=False)
    tokenizer.save_pretrained(folder)
    server.add("heads/asked", folder)
    texts = [f"Judge.Q:{query} D:{document}</s>Fits?" for query, document in PAIRS]
    expected = [
        logits_of(model, ids)[-1, VOCAB:].softmax(0)[1]
        for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]
    ]
    reply = ask("/v1/score", "asked", queries=QUERY, documents=DOCUMENTS, instruction="Judge.")
    assert column(reply, "score") == close(expected)
    assert column(ask("/classify", "asked", input=texts, add_special_tokens=False), "probs")[:, 0] == close(expected)

    body = {"model": "heads/asked", "queries": QUERY, "documents": DOCUMENTS, "instruction": "Judge"}
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE.replace("}}|", "}}."))  # it reads a system message
    server.add("heads/asked", folder)
    assert column(server.http.post("/v1/score", json=body).json(), "score") == close(expected)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE.replace("system", "nobody"))
    server.add("heads/asked", folder)
    assert "no place for `instruction`" in server.http.post("/v1/score", json=body).text


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", {"adapter_id": "heads/topics", "prompt": "Hi"}, "/classify"),
        ("/generate", {"adapter_id": "heads/tags", "prompt": "Hi", "stream": True}, "/pooling"),
        ("/v1/chat/completions", {"model": "heads/reward", "messages": CHAT}, "/classify"),
        ("/v1/embeddings", {"model": "heads/joined", "input": "Hi"}, "/v1/rerank"),
        ("/classify", {"model": "a", "input": "Hi"}, "/v1/chat/completions"),
        ("/classify", {"input": "Hi"}, "/v1/embeddings"),
        ("/classify", {"model": "heads/tags", "input": "Hi"}, "/pooling"),
        ("/pooling", {"model": "heads/yes-no", "input": "Hi", "task": "token_classify"}, "/v1/rerank"),
        ("/v1/rerank", {"model": "a", "query": "Hi", "documents": ["Ho"]}, "/generate"),
        ("/v1/score", {"model": "heads/entails", "queries": "Hi", "documents": "Ho"}, "/classify"),
    ],
)
def test_the_wrong_route_names_the_right_one(server, trained, path, body, named):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, '"wrong_route"' in reply.text, named in reply.text) == (400, True, True), reply.text


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/classify", {}, 400, "exactly one"),
        ("/classify", {"input": "Hi", "messages": CHAT}, 400, "exactly one"),
        ("/classify", {"messages": [CHAT, CHAT[0]]}, 400, "mixes"),
        ("/classify", {"messages": CHAT, "query": "Hi"}, 400, "`query`"),
        ("/classify", {"input": "Hi", "chat_template_kwargs": {"x": 1}}, 400, "`chat_template_kwargs`"),
        ("/classify", {"input": []}, 400, "empty"),
        ("/classify", {"input": "", "add_special_tokens": False}, 400, "no tokens"),
        ("/classify", {"input": [VOCAB]}, 400, "token id"),
        ("/classify", {"input": "x" * 600}, 400, "context_length_exceeded"),
        ("/classify", {"input": "Hi", "padding": "max_length"}, 400, "`padding`"),
        ("/classify", {"input": "Hi", "model": "nobody"}, 404, "model_not_found"),
        ("/pooling", {"input": "Hi", "dimensions": 2}, 400, "`dimensions`"),
        ("/pooling", {"input": "Hi", "step_tag_id": 2}, 400, "`step_tag_id`"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, 400, "2 queries"),
        ("/v1/score", {"queries": "a", "text_1": "a", "documents": "a"}, 400, "exactly one"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "empty"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 8193}, 400, "--max-choices"),
        ("/v1/rerank", {"query": "a" * 20_000, "documents": ["a"] * 1000}, 400, "once for each"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, 400, "rank_fields"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "instruction": "Judge"}, 400, "no place"),
        ("/v1/rerank", {"query": [5], "documents": [[6]], "model": "heads/yes-no"}, 400, "takes texts"),
    ],
)
def test_bad_requests(server, trained, path, body, status, named):
    reply = server.http.post(path, json={"model": "heads/reward"} | body)
    assert (reply.status_code, named in reply.text) == (status, True), reply.text


def test_the_scores_of_a_request_are_bounded(server, world, trained):
    make_classifier(world.model, world.root / "heads" / "wide", "TOKEN_CLS", labels=4096)
    server.add("heads/wide", world.root / "heads" / "wide")
    reply = server.http.post("/pooling", json={"model": "heads/wide", "input": [[5] * 400] * 3})
    assert (reply.status_code, "4,915,200 scores" in reply.text) == (400, True)


def test_loraxs_body_gets_loraxs_errors(server, trained):
    reply = server.http.post("/classify", json={"inputs": "Hi", "parameters": {"adapter_id": "heads/topics"}})
    assert (reply.status_code, reply.json()["error_type"], "`input`" in reply.text) == (422, "validation", True)


def test_a_classifier_does_not_mix_and_a_value_model_still_writes(server, world, trained):
    def mix(*ids):
        return {"input_ids": [5, 6], "adapters": [{"id": id, "weight": 1 / len(ids)} for id in ids], **GREEDY}

    refused = server.http.post("/generate", json=mix("heads/topics", "a")).json()
    assert (refused["code"], "classifier's head" in refused["detail"]) == ("adapters_do_not_mix", True)
    server.add("heads/policy", make_adapter(world.model, world.root / "heads" / "policy"))  # with no value head
    written = [
        server.generate(**mix(*ids))["output_ids"] for ids in (["heads/policy"], ["heads/value"], ["heads/value"] * 2)
    ]
    assert written == written[:1] * 3


def test_versions_keep_their_labels_and_pad_tokens(server, world, trained, ask):
    folder = shutil.copytree(world.root / "heads" / "reward", world.root / "heads" / "kept")
    (folder / "pytorch_model.bin").write_bytes(bytes(2 << 20))  # as if it were the whole model
    files = [("files", (path.name, path.read_bytes())) for path in folder.iterdir()]
    first = server.http.put("/admin/adapters/heads/kept", files=files).json()
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "helpful"}, "pad_token_id": 0}))
    command = ["adapters", "add", "heads/kept", str(folder), "--url", server.url, "--admin-key", ADMIN_KEY]
    assert CliRunner().invoke(app, command).exit_code == 0
    shutil.rmtree(folder)
    back = server.http.put("/admin/adapters/heads/kept", json={"version": 1}).json()
    assert (back["head"], back["digest"]) == (first["head"], first["digest"])
    old, new, again = (ask("/classify", f"kept@{n}", input=[5, 6, EOS])["data"][0] for n in (1, 2, 3))
    assert (old["label"], new["label"], again) == ("LABEL_0", "helpful", old | {"probs": close(old["probs"])})
    assert old["probs"] == close(logits_of(trained["reward"], [5, 6]).sigmoid()) != new["probs"]


def test_a_request_for_scores_is_aborted_by_its_id(server, trained):
    body = {"model": "heads/topics", "input": "Hi", "request_id": "scores-1"}
    with pausing(server) as pool:
        call(server, KEEP)
        reply = pool.submit(server.http.post, "/classify", json=body)
        wait_until(lambda: call(server, "/abort_requests", json={"request_ids": ["scores-1"]})["aborted"])
        assert (reply.result().status_code, reply.result().json()["error"]["code"]) == (503, "aborted")


def test_keys_prefixes_and_metrics(server, trained):
    body = {"model": "heads/joined", "query": "Hi", "documents": ["a", "b", "c"]}

    def status(key, path="/v2/rerank", **changes):
        return server.http.post(path, json=body | changes, headers={"Authorization": f"Bearer {key}"}).status_code

    for path in "/classify", "/classify_batch", "/pooling", "/score", "/v1/score", "/rerank", "/v1/rerank":
        assert status("not a key", path) == 401
    assert status(key_of("acme-app")) == 404

    def counted():
        return scrape(server)("loramux_prompt_tokens_total")

    before = counted()
    assert status(API_KEY) == 200
    wait_until(lambda: counted() - before >= 3 * len("Ask: Hia"))


@pytest.mark.soak
def test_a_base_that_is_a_reranker_and_its_adapters(tmp_path):
    """As Qwen3-Reranker is published: a Qwen3 with a CrossEncoder's files."""
    make_tokenizer().save_pretrained(base := make_family(tmp_path / "plain", "qwen3", head_dim=16))
    options = {"prompts": {"query": "Search"}, "default_prompt_name": "query"}
    model = cross_encoder(base, YES_NO, template=PAIR_TEMPLATE, **options)
    model.save_pretrained(str(tmp_path / "base"), create_model_card=False)
    expected = {"base": model.predict(PAIRS)}
    model.model.load_adapter(make_adapter(base, tmp_path / "a", target_modules=["q_proj", "v_proj"]))
    expected["a"] = model.predict(PAIRS)
    with serve(tmp_path / "base", "--served-model-name", "base", "--adapter", f"a={tmp_path / 'a'}") as server:
        for name, scores in expected.items():
            reply = server.http.post("/v1/score", json={"model": name, "queries": QUERY, "documents": DOCUMENTS})
            assert column(reply.json(), "score") == close(scores)
    assert expected["a"] != close(expected["base"])


def run_script(variable, script, *arguments):
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [os.environ[variable], Path(__file__).with_name(script), *arguments]
    output = subprocess.run(command, env=os.environ | offline, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.clients
def test_litellms_and_coheres_rerank_clients(server, trained):
    seen = run_script("LITELLM_PYTHON", "run_rerank.py", server.url, API_KEY, "heads/joined", QUERY, *DOCUMENTS)
    best = [[each["corpus_id"], close(each["score"])] for each in trained["joined"].rank(QUERY, DOCUMENTS, top_k=3)]
    assert len(seen["rankings"]) == 7 and seen["rankings"] == dict.fromkeys(seen["rankings"], best)
    assert seen["texts"] == [[DOCUMENTS[index] for index, _ in best]] * 2
    assert seen["errors"] == ["NotFoundError", "BadRequestError", "UnauthorizedError"]


@pytest.mark.clients
def test_loraxs_client_reaches_its_routes(server):
    """It can name no adapter there, so all that it can get is the base model's refusal."""
    call = "import lorax, sys; lorax.Client(sys.argv[1], headers={'Authorization': sys.argv[2]}).classify('Hi')"
    command = [os.environ["LORAX_PYTHON"], "-c", call, server.url, f"Bearer {API_KEY}"]
    assert "ValidationError: This model has no head" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.clients
def test_the_process_reward_and_value_models_of_trl_1_0(server, world, model_folder, ask):
    """Later releases of TRL have neither."""
    root = world.root / "heads"
    for name, seen in run_script("TRL_1_0_PYTHON", "run_trl_heads.py", model_folder, root).items():
        server.add(f"heads/{name}", root / name)
        assert column(ask("/pooling", name, input=seen["ids"], use_activation=False), "data") == close([seen["scores"]])
