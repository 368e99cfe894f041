"""`allowed_token_ids`, `bad_words` and the logprobs of chosen tokens, in each protocol's spelling."""

import asyncio
import json
import re
from contextvars import Context

import pytest
import torch

from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.context import RequestContext, current_context
from loramux.app.api.serving.request import Options
from loramux.app.api.serving.token_rules import add_token_rules
from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineSettings
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.common.settings import Settings
from loramux.app.engine.sample.token_rules import load_rules
from loramux.app.tokenizer.generation_config import read_generation_config
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer
from tests.support.engine.constraints import TOKENIZER
from tests.support.engine.speculation import LETTERS
from tests.support.models.tiny import EOS, VOCAB, oracle_logprobs

A, B, C = LETTERS
PURR = VOCAB + 2  # a word that the adapter `tokens` adds
NAMED = [200, 7, EOS]
CHAT = [{"role": "user", "content": "Hi"}]


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def near(values):
    return pytest.approx(values.tolist(), abs=1e-4)


def test_every_protocol_writes_what_transformers_writes(server, client, world):
    prompt = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    allowed, words = ids_of("abcd "), ["]a", "]b", "]c", "aa", " bb", "cc", "dd", "  ", "bcd", "aba"]
    spellings = [ids_of(text) for word in words for text in ([word.strip(), f" {word.strip()}"], [word])[word == "  "]]

    def transformers(**banned):
        options = {"prefix_allowed_tokens_fn": lambda *_: allowed, "repetition_penalty": 1.3, "max_new_tokens": 16}
        return world.oracle("a").generate(torch.tensor([prompt]), **options, **banned)[0, len(prompt) :].tolist()

    expected = transformers(bad_words_ids=spellings)
    assert expected != transformers()
    fields = {"allowed_token_ids": allowed, "bad_words": words, "repetition_penalty": 1.3, "temperature": 0}
    assert server.generate(input_ids=prompt, adapter_id="a", max_new_tokens=16, **fields)["output_ids"] == expected
    text, asked = TOKENIZER.decode(expected), {"model": "a", "max_tokens": 16, "extra_body": fields}
    assert [each.text for each in client.completions.create(prompt=[prompt] * 2, n=2, **asked).choices] == [text] * 4
    assert client.chat.completions.create(messages=CHAT, **asked).choices[0].message.content == text
    body = {"model": "a", "token_ids": prompt, "sampling_params": fields | {"max_tokens": 16}}
    assert server.http.post("/inference/v1/generate", json=body).json()["choices"][0]["token_ids"] == expected


def test_they_hold_beside_a_grammar_and_against_a_bias(server):
    fields = {"prompt": "x", "regex": "[a-z]{12}", "temperature": 1, "seed": 1, "n": 4, "logit_bias": {A: 100}}
    texts = [each["text"] for each in server.generate(**fields, allowed_token_ids=[*LETTERS, EOS], bad_words=["aa"])]
    assert all(re.fullmatch("(a[bc]){6}", text) for text in texts) and len(set(texts)) > 1
    reply = server.http.post("/generate", json=fields | {"allowed_token_ids": ids_of("7")})
    assert (reply.status_code, "allowed_token_ids" in reply.json()["detail"]) == (422, True)


def test_an_adapters_own_tokens_are_allowed_banned_and_scored(server, world):
    fields = {"input_ids": [5], "adapter_id": "tokens", "max_new_tokens": 2, "allowed_token_ids": [PURR, A]}
    reply = server.generate(**fields, logit_bias={PURR: 100}, logprob_token_ids=[PURR, VOCAB])
    assert reply["output_ids"] == [PURR] * 2
    rows = oracle_logprobs(world.oracle("tokens"), [5, PURR])
    assert reply["token_id_logprobs"] == [near(row[[PURR, VOCAB]]) for row in rows]
    assert server.generate(**fields, logit_bias={PURR: 100}, bad_words=["purr"])["output_ids"] == [A] * 2


def test_chosen_tokens_have_the_logprobs_of_transformers_in_each_protocol(server, client, world):
    prompt = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    ids = world.greedy("a", prompt, 3)
    rows = oracle_logprobs(world.oracle("a"), prompt + ids)[:-1]
    before, after = rows[:-3], rows[-3:]
    greedy = {"temperature": 0, "ignore_eos": True}
    native = server.generate(
        input_ids=prompt, adapter_id="a", max_new_tokens=3, logprob_token_ids=NAMED, prompt_logprobs=True, **greedy
    )
    assert native["token_id_logprobs"] == [near(row[NAMED]) for row in after]
    assert native["prompt_token_id_logprobs"] == [None, *(near(row[NAMED]) for row in before)]

    expected = [
        pytest.approx({f"token_id:{id}": row[id].item() for id in (token, *NAMED)}, abs=1e-4)
        for token, row in zip(ids, after, strict=True)
    ]
    fields = greedy | {"logprob_token_ids": NAMED, "return_tokens_as_token_ids": True}
    asked = {"model": "a", "max_tokens": 3, "extra_body": fields}
    assert client.completions.create(prompt=prompt, logprobs=1, **asked).choices[0].logprobs.top_logprobs == expected
    content = client.chat.completions.create(messages=CHAT, logprobs=True, **asked).choices[0].logprobs.content
    assert [{top.token: top.logprob for top in each.top_logprobs} for each in content] == expected
    body = {"model": "a", "token_ids": prompt, "sampling_params": fields | {"max_tokens": 3, "logprobs": 3}}
    content = server.http.post("/inference/v1/generate", json=body).json()["choices"][0]["logprobs"]["content"]
    assert [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in content] == expected

    def triples(rows, named):
        return [[[pytest.approx(row[id].item(), abs=1e-4), id, None] for id in named] for row in rows]

    sglang = {"lora_path": "a", "return_logprob": True, "logprob_start_len": len(prompt) - 3}
    params = greedy | {"max_new_tokens": 3}
    replies = server.generate(input_ids=[prompt] * 2, token_ids_logprob=[NAMED, [9]], sampling_params=params, **sglang)
    for reply, named in zip(replies, (NAMED, [9]), strict=True):
        assert reply["meta_info"]["output_token_ids_logprobs"] == triples(after, named)
        assert reply["meta_info"]["input_token_ids_logprobs"] == [None, *triples(before[-2:], named)]
    params = {"max_new_tokens": 0}
    meta = server.generate(input_ids=prompt, token_ids_logprob_rows=[[9], NAMED], sampling_params=params, **sglang)
    by_row = [None, *triples(before[-2:-1], [9]), *triples(before[-1:], NAMED)]
    assert meta["meta_info"]["input_token_ids_logprobs"] == by_row


def test_processed_logprobs_of_chosen_tokens_are_those_among_the_allowed(server, world):
    fields = {"allowed_token_ids": [A, B], "logprob_token_ids": LETTERS, "logprobs_mode": "processed"}
    [found] = server.generate(input_ids=[5], max_new_tokens=1, **fields)["token_id_logprobs"]
    assert (found[:2], found[2]) == (near(oracle_logprobs(world.oracle(), [5])[0, [A, B]].log_softmax(0)), -9999)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [PURR]}, "`allowed_token_ids` has the token id 260"),
        ({"allowed_token_ids": [A, B], "bad_words": ["a", "b"]}, "No token is left"),
        ({"allowed_token_ids": [EOS, A], "bad_words": ["a"], "min_tokens": 1}, "`min_tokens` holds back"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["a"] * 1025}, "1024"),
        ({"bad_words": [f"{n:040}" for n in range(300)]}, "more than 16,384 tokens"),
        ({"logprob_token_ids": [5]}, "needs `logprobs`"),
        ({"logprob_token_ids": [-1], "logprobs": 1}, "`logprob_token_ids` has the token id -1"),
        ({"logprob_token_ids": [5] * 1025, "logprobs": 1}, "1024"),
    ],
)
def test_an_empty_contradictory_or_oversized_set_is_a_400(server, body, named):
    reply = server.http.post("/v1/completions", json={"prompt": "x"} | body)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (400, True), reply.text


def new_context(**limits):
    settings = Settings(engine=EngineSettings(model_folder=""), model="", served_model_name="", **limits)
    return RequestContext("", Buffers(settings), None)


def test_a_request_adds_to_the_models_own_rules_and_lifts_none(world):
    tokenizer = ModelTokenizer(world.model)
    own = {"suppress_tokens": [A], "sequence_bias": [[[C, B], 5.0], [[C, C], 2.0]]}
    tokenizer.defaults = read_generation_config(json.dumps(own).encode())

    def join(prompts=1, **fields):
        context = Context()
        context.run(current_context.set, new_context())
        adding = add_token_rules(SamplingParams(max_new_tokens=1), Options(**fields), tokenizer, VOCAB, prompts)
        return load_rules(context.run(asyncio.run, adding).rules)

    rules, bias = join(allowed_token_ids=LETTERS, bad_words=["cb"]), torch.zeros(VOCAB)
    rules.add_constant_bias(bias.numpy())
    assert bias.isfinite().nonzero()[:, 0].tolist() == [B, C]
    assert {token: bias for _, token, bias in rules.changes([5, C], 2, 1).tolist()} == {B: -torch.inf, C: 2.0}
    with pytest.raises(Problem, match="No token is left"):
        join(allowed_token_ids=[A])
    with pytest.raises(Problem, match="the limit is 16,777,216"):
        join(prompts=2**23, allowed_token_ids=LETTERS)


def test_a_replys_arrays_count_as_held_memory_until_its_request_ends():
    context = new_context(max_buffered_bytes=100, max_body_bytes=100)
    context.hold_reply(60)
    with pytest.raises(Problem, match="--max-buffered-bytes") as refused:
        context.hold_reply(60)
    assert (refused.value.code, context.buffers.total) == ("reply_too_large", 60)
    context.release()
    context.hold_reply(10)  # the engine runs on until it sees the cancel
    assert context.buffers.total == 0
