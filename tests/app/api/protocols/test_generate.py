"""The native route, against transformers with PEFT."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models.tiny import BOS, EOS, VOCAB, load_oracle, oracle_logprobs
from tests.support.server.serving import wait_until
from tests.support.server.shared import INVOCATION, SECOND_EOS, key_of

PROMPT = "Grüße, 世界"
FREE = {"ignore_eos": True}


def scores_of(oracle, ids):
    table = oracle_logprobs(oracle, ids)
    return [table[n, token].item() for n, token in enumerate(ids[1:])]


def close_to(values):
    return pytest.approx(values, abs=1e-3)


def joined(events, field):
    return [item for event in events for item in event[field]]


def test_requests_in_one_batch_each_get_their_own_adapter(server, world):
    ids, names = world.tokenizer.encode(PROMPT), [None, "a", "b"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(
            pool.map(lambda n: server.generate(prompt=PROMPT, adapter_id=n, max_new_tokens=24, **FREE), names)
        )
    for name, reply in zip(names, replies, strict=True):
        expected = world.greedy(name, ids, 24)
        assert reply.pop("id")
        assert reply["usage"].pop("cached_tokens") < len(ids)
        assert reply == {
            "text": world.tokenizer.decode(expected, skip_special_tokens=True),
            "output_ids": expected,
            "finish_reason": "length",
            "adapter": name and {"id": name, "version": 1},
            "usage": {"prompt_tokens": len(ids), "completion_tokens": 24, "accepted_tokens": 0},
        }
    assert len({reply["text"] for reply in replies}) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_adds_up_to_the_whole_reply(server, world, seed):
    body = {"prompt": PROMPT, "adapter_id": "a", "max_new_tokens": 60, "temperature": 1.5, "seed": seed, **FREE}
    whole, events = server.generate(**body, logprobs=True), server.stream(**body, logprobs=True)
    assert joined(events, "output_ids") == whole["output_ids"]
    assert joined(events, "output_logprobs") == close_to(whole["output_logprobs"])
    assert "".join(event["text"] for event in events) == whole["text"]
    assert whole["text"] == world.tokenizer.decode(whole["output_ids"], skip_special_tokens=True)
    assert all(not {"finish_reason", "adapter", "usage"} & set(event) for event in events[:-1])
    assert (events[-1]["finish_reason"], events[-1]["adapter"]) == ("length", {"id": "a", "version": 1})
    assert events[-1]["usage"]["completion_tokens"] == 60


def test_characters_and_stop_strings_that_span_tokens(server, world):
    bias = dict.fromkeys(world.tokenizer.encode("é", add_special_tokens=False), 60)
    body = {"prompt": "x", "max_new_tokens": 200, "temperature": 20, "top_k": 2, "seed": 1, "logit_bias": bias}
    free = server.generate(**body)
    assert "éé" in free["text"]
    body["stop"] = ["never", "éé"]
    whole, events = server.generate(**body, logprobs=True), server.stream(**body)
    assert whole["text"] == "".join(event["text"] for event in events) == free["text"].partition("éé")[0]
    assert whole["finish_reason"] == events[-1]["finish_reason"] == "stop"
    assert world.tokenizer.decode(whole["output_ids"]) == whole["text"] + "éé"
    assert joined(events, "output_ids") == whole["output_ids"]
    assert len(whole["output_logprobs"]) == whole["usage"]["completion_tokens"] == len(whole["output_ids"])


def test_text_held_for_a_stop_string_comes_at_the_end(server, world):
    body = {"prompt": "x", "max_new_tokens": 5, "logit_bias": {world.tokenizer.convert_tokens_to_ids("z"): 100}}
    assert server.generate(**body, stop="zzzzzz")["text"] == "zzzzz"
    assert server.generate(**body, stop="zz")["text"] == ""
    late = server.generate(**body, stop="zz", min_new_tokens=4)
    assert (late["text"], len(late["output_ids"])) == ("zz", 4)


@pytest.mark.parametrize(("token", "extra"), [(EOS, {}), (SECOND_EOS, {}), (77, {"stop_token_ids": [77], **FREE})])
def test_each_stop_token_ends_the_text(server, token, extra):
    body = {"prompt": "x", "max_new_tokens": 6, "logit_bias": {token: 100}}
    reply = server.generate(**body, **extra)
    assert (reply["output_ids"], reply["text"], reply["finish_reason"]) == ([token], "", "stop")
    assert server.generate(**body, **extra, min_new_tokens=3)["output_ids"].index(token) == 3
    assert server.generate(**body, **FREE)["output_ids"] == [token] * 6


def test_messages_get_one_bos(server, world):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    ids = world.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1
    reply = server.generate(messages=messages, adapter_id="b", max_new_tokens=0, prompt_logprobs=True)
    assert reply["prompt_logprobs"][0] is None
    assert reply["prompt_logprobs"][1:] == close_to(scores_of(world.oracle("b"), ids))
    assert (reply["output_ids"], reply["finish_reason"]) == ([], "length")


def test_logprobs_are_the_models_own(server, world):
    ids = world.tokenizer.encode(PROMPT)
    body = {"input_ids": ids, "adapter_id": "a", "max_new_tokens": 6, "temperature": 0.5, "top_k": 2, "seed": 3, **FREE}
    reply = server.generate(**body, logprobs=True, prompt_logprobs=True, top_logprobs=3)
    everything = ids + reply["output_ids"]
    assert reply["prompt_logprobs"][1:] + reply["output_logprobs"] == close_to(scores_of(world.oracle("a"), everything))
    best = oracle_logprobs(world.oracle("a"), everything)[:-1].topk(3)
    tops = reply["prompt_top_logprobs"][1:] + reply["top_logprobs"]
    assert [[entry["id"] for entry in top] for top in tops] == best.indices.tolist()
    assert [entry["logprob"] for top in tops for entry in top] == close_to(best.values.flatten().tolist())
    assert tops[0][0]["text"] == world.tokenizer.decode(tops[0][0]["id"])

    processed = server.generate(**body, top_logprobs=3, logprobs_mode="processed")
    expected = (best.values[len(ids) - 1 :, :2] / 0.5).log_softmax(-1)
    assert [entry["logprob"] for top in processed["top_logprobs"] for entry in top] == close_to(
        expected.flatten().tolist()
    )


def test_choices_differ_and_repeat_with_their_seed(server):
    body = {"prompt": PROMPT, "n": 3, "max_new_tokens": 12, "temperature": 1, "seed": 2**64 - 1, **FREE}
    replies, events = server.generate(**body), server.stream(**body)
    assert [reply["index"] for reply in replies] == [0, 1, 2]
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3
    for reply in replies:
        own = [event for event in events if event["index"] == reply["index"]]
        assert joined(own, "output_ids") == reply["output_ids"]
        assert own[-1]["finish_reason"] == "length"
    del body["seed"]
    assert server.generate(**body)[0]["output_ids"] != server.generate(**body)[0]["output_ids"]


def test_the_default_length_is_cut_to_the_context(server):
    assert server.generate(input_ids=[5] * 509, **FREE)["usage"]["completion_tokens"] == 3


def test_a_prefix_is_reused_only_under_the_same_salt(server):
    def cached(**extra):
        return server.generate(input_ids=list(range(2, 130)), max_new_tokens=1, **extra)["usage"]["cached_tokens"]

    assert cached(cache_salt="one") == 0
    assert cached(cache_salt="one") >= 64
    assert cached(cache_salt="two") == 0


def test_a_mix_adds_each_update_times_its_weight(server, world):
    merged = load_oracle(world.model)
    with torch.no_grad():
        for name, weight in (("a", 0.7), ("b", -0.4)):
            for path, module in world.oracle(name).base_model.model.named_modules():
                if hasattr(module, "get_delta_weight"):
                    merged.get_submodule(path).weight += weight * module.get_delta_weight("default")
    mix = [{"id": "a@1", "weight": 0.7}, {"id": "b", "weight": -0.4}]
    reply = server.generate(prompt=PROMPT, adapters=mix, max_new_tokens=0, prompt_logprobs=True)
    assert reply["prompt_logprobs"][1:] == close_to(scores_of(merged, world.tokenizer.encode(PROMPT)))
    assert reply["adapters"] == [{"id": "a", "version": 1, "weight": 0.7}, {"id": "b", "version": 1, "weight": -0.4}]


@pytest.mark.parametrize("prompt", [f"one {INVOCATION} two {INVOCATION} three", f"ends {INVOCATION}", "none <g"])
def test_alora_acts_from_its_last_invocation(server, world, prompt):
    ids = world.tokenizer.encode(prompt)
    reply = server.generate(prompt=prompt, adapter_id="alora", max_new_tokens=8, prompt_logprobs=True, **FREE)
    assert reply["prompt_logprobs"][1:] == close_to(scores_of(world.oracle("alora"), ids))
    assert reply["output_ids"] == world.greedy("alora", ids, 8)
    assert (reply["output_ids"] == world.greedy(None, ids, 8)) == (INVOCATION not in prompt)


def test_alora_shares_the_bases_prefix(server):
    document = "a long shared document. " * 8
    server.generate(prompt=document, max_new_tokens=1)
    reply = server.generate(prompt=document + INVOCATION, adapter_id="alora", max_new_tokens=1)
    assert reply["usage"]["cached_tokens"] >= 128


def test_added_tokens_tokenize_decode_and_stop_for_their_adapter_alone(server, world):
    own, turn, end = AutoTokenizer.from_pretrained(world.root / "tokens"), VOCAB, VOCAB + 1
    messages = [{"role": "user", "content": "hi"}]
    ids = own.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(turn) == 2
    reply = server.generate(messages=messages, adapter_id="tokens", max_new_tokens=6, prompt_logprobs=True, **FREE)
    assert reply["prompt_logprobs"][1:] == close_to(scores_of(world.oracle("tokens"), ids))
    assert reply["output_ids"] == world.greedy("tokens", ids, 6)

    body = {"prompt": "<|turn|>", "max_new_tokens": 2}
    forced = server.generate(**body, adapter_id="tokens", logit_bias={turn: 100})
    assert (forced["text"], forced["usage"]["prompt_tokens"]) == ("<|turn|><|turn|>", 2)
    ended = server.generate(**body, adapter_id="tokens", logit_bias={end: 100})
    assert (ended["output_ids"], ended["finish_reason"]) == ([end], "stop")

    assert server.generate(**body, adapter_id="a")["usage"]["prompt_tokens"] == 9
    assert server.http.post("/generate", json={"input_ids": [turn], "adapter_id": "a"}).status_code == 400


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_cancelled(server, stream):
    def status():
        return server.http.get("/status").json()

    before = status()["steps"]
    body = json.dumps({"prompt": "x", "adapter_id": "a", "n": 64, "max_new_tokens": 500, "stream": stream, **FREE})
    with server.connect() as connection:
        head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: {server.http.headers['authorization']}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: status()["running"])
    wait_until(lambda: not status()["sequences"] and not status()["used_pages"])
    assert status()["steps"] - before < 1000  # to the end, 16 at a time, would be 2,000


def test_a_full_queue_answers_429_to_the_tenant_that_filled_it_and_recovers(server):
    body = {"prompt": "x", "n": 8192, "max_new_tokens": 500, "stream": True, **FREE}
    with httpx.stream("POST", f"{server.url}/generate", json=body, headers=server.http.headers, timeout=60):
        reply = server.http.post("/generate", json={"prompt": "x"})
        other = {"Authorization": f"Bearer {key_of('globex')}"}
        assert server.http.post("/generate", json={"prompt": "x", "max_new_tokens": 1}, headers=other).is_success
    assert (reply.status_code, reply.json()["code"], reply.headers["retry-after"]) == (429, "queue_full", "1")
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    assert server.generate(prompt="x", max_new_tokens=1)["output_ids"]
