"""Routed experts in each protocol's form, read as the trainers read them, from a server with a trainer's flags."""

import base64
import io
import json

import numpy as np
import pytest

from tests.support.engine.constraints import TOKENIZER
from tests.support.engine.routed_experts import oracle_experts
from tests.support.engine.speculation import FEW
from tests.support.models.experts import EVERYTHING, make_moe
from tests.support.server.serving import serve

CHAT = [{"role": "user", "content": "Tell me of the experts that a token visits."}]
PROMPT = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
PARAMS = {"max_tokens": 6, "ignore_eos": True, "seed": 0, "n": 2}
PATH = "/inference/v1/generate"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    root = tmp_path_factory.mktemp("routed")
    model = make_moe(root / "model", "qwen3_moe")
    oracle = EVERYTHING.oracle(model, EVERYTHING.write(model, root / "a"))
    flags = "--enable-return-routed-experts", "--return-sampling-mask", "--logprobs-mode", "processed"
    limits = "--max-buffered-bytes", "256KiB", "--max-body-bytes", "64KiB"
    with serve(model, *flags, *limits, "--speculate", 3, "--adapter", f"a={root / 'a'}") as server:

        def check(found, ids, start=0):
            np.testing.assert_array_equal(np.sort(found), oracle_experts(oracle, PROMPT + ids)[start:-1])

        yield server, check


def post(server, path, **body):
    """The reply, or a stream's events."""
    reply = server.http.post(path, json={"model": "a"} | body)
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return reply.json()
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-2]]


def npy(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


def int32(text):
    return np.frombuffer(base64.b64decode(text), np.int32).reshape(-1, 2, 3)


@pytest.mark.soak
def test_vllms_form_comes_unasked(moe):
    server, check = moe
    params = PARAMS | {"routed_experts_prompt_start": 5, "return_token_ids": True}
    events = post(server, PATH, token_ids=PROMPT, sampling_params=params, stream=True)
    for reply in (
        post(server, "/v1/completions", prompt=PROMPT, **params),
        post(server, "/v1/chat/completions", messages=CHAT, **params),
        whole := post(server, PATH, token_ids=PROMPT, sampling_params=params),
    ):
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] and len(reply["choices"]) == 2
        for choice in reply["choices"]:
            assert npy(choice["routed_experts"]).dtype == np.uint8
            check(npy(choice["routed_experts"]), choice["token_ids"], 5)
    streamed = {each["index"]: each["routed_experts"] for event in events for each in event["choices"]}
    assert streamed == {each["index"]: each["routed_experts"] for each in whole["choices"]}
    native = server.generate(input_ids=PROMPT, adapter_id="a", max_new_tokens=4, routed_experts=True)
    check(npy(native["routed_experts"]), native["output_ids"])
    assert "routed_experts" not in server.generate(input_ids=PROMPT, max_new_tokens=1)
    declined = post(server, "/v1/completions", prompt=PROMPT, max_tokens=1, return_routed_experts=False)
    assert "routed_experts" not in declined["choices"][0]


@pytest.mark.soak
def test_sglangs_form(moe):
    server, check = moe
    body = {"input_ids": PROMPT, "lora_path": "a", "return_routed_experts": True}
    params = {"max_new_tokens": 5, "ignore_eos": True, "sampling_seed": 0}
    for start, reply in (
        (0, server.generate(**body, sampling_params=params)),
        (len(PROMPT) - 1, server.stream(**body, sampling_params=params, routed_experts_start_len=-1)[-1]),
    ):
        check(int32(reply["meta_info"]["routed_experts"]), reply["output_ids"], start)
    asked = PARAMS | {"return_routed_experts": True, "routed_experts_start_len": 3, "return_token_ids": True}
    reply = post(server, "/v1/chat/completions", messages=CHAT, **asked)
    check(int32(reply["sglext"]["routed_experts"]), reply["choices"][0]["token_ids"], 3)
    assert post(server, "/v1/completions", prompt=PROMPT, stream=True, **asked)[-1]["sglext"] == reply["sglext"]


@pytest.mark.soak
def test_the_form_of_prime_rl_and_skyrl(moe):
    server, check = moe
    params = PARAMS | {"routed_experts_prompt_start": 7}
    for path, own in (PATH, {"routed_experts_format": "raw"}), ("/skyrl/v1/generate", {}):
        reply = server.http.post(path, json={"model": "a", "token_ids": PROMPT, "sampling_params": params | own})
        assert b'"routed_experts":{"data":"' in reply.content  # prime-rl's client looks for these bytes
        choice = reply.json()["choices"][0]
        raw = choice["routed_experts"]
        check(np.frombuffer(base64.b64decode(raw["data"]), raw["dtype"]).reshape(raw["shape"]), choice["token_ids"], 7)
        assert (raw["start"], raw["dtype"]) == (7, "uint8")


@pytest.mark.soak
def test_a_stop_string_ends_them_though_the_engine_runs_on(moe):
    server, check = moe
    params = {"max_tokens": 200, "logit_bias": FEW, "stop": ["aab", "bba", "cca"], "seed": 0, "n": 4}
    for choice in post(server, PATH, token_ids=PROMPT, sampling_params=params)["choices"]:
        assert choice["finish_reason"] == "stop"
        check(npy(choice["routed_experts"]), choice["token_ids"])


@pytest.mark.soak
def test_the_flags_show_to_trainers_and_the_limits_hold(moe):
    server, _ = moe
    config = server.http.get("/server_info?config_format=json").json()["vllm_config"]["model_config"]
    assert config["return_sampling_mask"] and config["enable_return_routed_experts"]
    choice = post(server, PATH, token_ids=PROMPT, sampling_params=PARAMS | {"top_k": 4})["choices"][0]
    assert [len(mask) for mask in choice["sampling_mask"]] == [4] * 6
    for params, status, named in (
        ({"routed_experts_prompt_start": len(PROMPT) + 1}, 400, "start at"),
        ({"n": 1000}, 422, "--max-buffered-bytes"),  # by its prompt alone
        ({"n": 16, "max_tokens": 100, "return_sampling_mask": True}, 422, "--max-buffered-bytes"),
    ):
        reply = server.http.post(PATH, json={"token_ids": PROMPT, "sampling_params": PARAMS | params})
        assert (reply.status_code, named in reply.json()["error"]["message"]) == (status, True)
    assert post(server, PATH, token_ids=PROMPT, sampling_params=PARAMS | {"n": 100, "max_tokens": 1})["choices"]


def test_a_server_without_the_flag_refuses_to_be_asked(server):
    for path, body in (
        ("/generate", {"prompt": "x", "routed_experts": True}),
        ("/generate", {"text": "x", "return_routed_experts": True}),
        ("/v1/completions", {"prompt": "x", "return_routed_experts": True}),
        ("/skyrl/v1/generate", {"token_ids": [5], "sampling_params": {}}),
    ):
        reply = server.http.post(path, json=body)
        assert (reply.status_code, "--enable-return-routed-experts" in reply.text) == (400, True)
