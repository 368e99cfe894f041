"""SGLang's protocol. The shapes are those of its 0.5.17 source."""

import pytest

from tests.support.models.tiny import EOS, oracle_logprobs

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 20}


def test_a_reply_has_sglangs_shape(server, world):
    ids = world.tokenizer.encode("Hello")
    reply = server.generate(text="Hello", lora_path="a", sampling_params=GREEDY | {"top_k": -1, "regex": None}, rid="r")
    expected = world.greedy("a", ids, 20)
    assert reply == {
        "text": world.tokenizer.decode(expected, skip_special_tokens=True),
        "output_ids": expected,
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "length", "length": 20},
            "prompt_tokens": len(ids),
            "completion_tokens": 20,
            "cached_tokens": 0,
        },
    }


def test_fields_that_sglangs_benchmarks_always_send_are_taken(server, world):
    idle = {"return_logprob": False, "return_routed_experts": False, "logprob_start_len": -1, "image_data": None}
    reply = server.generate(input_ids=[5], lora_path="a", sampling_params=GREEDY, **idle)
    assert reply["output_ids"] == world.greedy("a", [5], 20)


def test_a_stream_is_cumulative(server, world):
    body = {"input_ids": [5, 6, 7], "lora_path": None, "sampling_params": GREEDY | {"max_new_tokens": 100}}
    *earlier, last = server.stream(**body)
    assert last["output_ids"] == world.greedy(None, [5, 6, 7], 100)
    assert last["text"] == world.tokenizer.decode(last["output_ids"], skip_special_tokens=True)
    assert earlier
    for event in earlier:
        assert last["text"].startswith(event["text"])
        assert event["output_ids"] == last["output_ids"][: event["meta_info"]["completion_tokens"]]
        assert event["meta_info"]["finish_reason"] is None


def test_the_finish_reason_says_what_matched(server, world):
    def finish(token, **params):
        params |= {"logit_bias": {token: 100}}
        return server.generate(text="x", sampling_params=params)["meta_info"]["finish_reason"]

    z = world.tokenizer.convert_tokens_to_ids("z")
    assert finish(EOS) == {"type": "stop", "matched": EOS}
    assert finish(z, stop="zz") == {"type": "stop", "matched": "zz"}
    assert finish(z) == {"type": "length", "length": 128}


def test_a_batch_takes_an_adapter_for_each_prompt(server, world):
    body = {"input_ids": [[5, 6], [7], [8, 9]], "lora_path": ["a", None, "b"], "sampling_params": GREEDY}
    expected = [world.greedy(name, ids, 20) for name, ids in zip(body["lora_path"], body["input_ids"], strict=True)]
    assert [reply["output_ids"] for reply in server.generate(**body)] == expected
    assert {event["index"]: event["output_ids"] for event in server.stream(**body)} == dict(enumerate(expected))


def test_a_batch_with_one_bad_prompt_starts_nothing(server):
    reply = server.http.post("/generate", json={"text": ["x", "y"], "lora_path": ["a", "nobody"]})
    assert reply.status_code == 404
    assert "nobody" in reply.json()["error"]["message"]
    assert server.http.get("/status").json()["sequences"] == 0


def test_logprobs_come_as_triples(server, world):
    ids = [5, 6, 7, 8]
    body = {"input_ids": ids, "lora_path": "b", "sampling_params": GREEDY, "return_logprob": True}
    reply = server.stream(**body, logprob_start_len=1, top_logprobs_num=2)[-1]
    meta, everything = reply["meta_info"], ids + reply["output_ids"]
    table = oracle_logprobs(world.oracle("b"), everything)
    expected = [[pytest.approx(table[n, id].item(), abs=1e-3), id, None] for n, id in enumerate(everything[1:])]
    assert meta["input_token_logprobs"] == [[None, 6, None], *expected[1:3]]
    assert meta["output_token_logprobs"] == expected[3:]
    assert [top[0] for top in meta["output_top_logprobs"]] == expected[3:]
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None, 2, 2]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"text": "x", "max_new_tokens": 2}, "with `text` is read as SGLang's"),
        ({"input_ids": [5], "rid": ["a", "b"]}, "`rid` has 2 items"),
        ({"text": "x", "lora_name": "a"}, "lora_name"),
        ({"text": "x", "sampling_params": {"ebnf": "root ::= 'a'"}}, "ebnf"),
        ({"text": "x", "image_data": "cat.png"}, "`image_data` is not supported"),
        ({"text": "x", "return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"text": "x", "sampling_params": {"temperature": -1}}, "temperature"),
        ({"text": ["x", "y"], "lora_path": ["a"]}, "lora_path"),
        ({"input_ids": [1, [2]], "lora_path": "a"}, "input_ids"),
    ],
)
def test_errors_have_sglangs_shape(server, body, named):
    reply = server.http.post("/generate", json=body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_loading_a_name_again_serves_the_new_weights(server, world):
    for name in "ab":
        reply = server.http.post("/load_lora_adapter", json={"lora_name": "live", "lora_path": str(world.root / name)})
        assert (reply.status_code, reply.json()["success"]) == (200, True)
        assert {"live", "a"} <= set(reply.json()["loaded_adapters"])
        output = server.generate(input_ids=[5], lora_path="live", sampling_params=GREEDY)["output_ids"]
        assert output == world.greedy(name, [5], 20)
    assert "live" not in server.http.post("/unload_lora_adapter", json={"lora_name": "live"}).json()["loaded_adapters"]
    again = server.http.post("/unload_lora_adapter", json={"lora_name": "live"})
    assert (again.status_code, again.json()["success"]) == (404, False)
    assert "live" in again.json()["error_message"]


def test_a_stop_string_is_kept_on_request(server, world):
    params = {"logit_bias": {world.tokenizer.convert_tokens_to_ids("z"): 100}, "stop": "zz"}
    body = {"text": ["x", "x"], "sampling_params": [params | {"no_stop_trim": True, "n": 2}, params]}
    assert [reply["text"] for reply in server.generate(**body)] == ["zz", "zz", ""]
    assert {event["index"]: event["text"] for event in server.stream(**body)} == {0: "zz", 1: "zz", 2: ""}


@pytest.mark.parametrize("params", [{"json_schema": '{"enum": [1, 2]}'}, {"regex": "1|2", "json_schema": None}])
def test_a_constraint_is_kept_to(server, params):
    assert server.generate(text="x", sampling_params=params)["text"].strip() in ("1", "2")


def test_its_frontend_finds_the_models_name(server):
    assert server.http.get("/get_model_info").json()["model_path"] == server.http.get("/status").json()["model"]
