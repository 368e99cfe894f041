"""POST /inference/v1/generate. The shapes are those of vLLM 0.36, and of what TRL, SkyRL and prime-rl read."""

import base64
import io
import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from transformers.generation import logits_process as processors
from typer.testing import CliRunner

from loramux.app.api.protocols.token_generation.body import TokensBody, translate
from loramux.app.api.serving.generation import _array_bytes
from loramux.app.cli.main import app
from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineSettings, Logprob, Output
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.common.settings import Settings
from tests.support.models.tiny import EOS, oracle_logprobs

PATH = "/inference/v1/generate"
PROMPT = [0, 50, 60, 70, 80]
FILTERED = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "seed": 2**63 - 5, "max_tokens": 6, "ignore_eos": True}


def post(server, params, **body):
    return server.http.post(PATH, json={"token_ids": PROMPT, "sampling_params": params} | body)


def generate(server, params, **body):
    reply = post(server, params, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def filtered(logprobs):
    chain = [processors.TemperatureLogitsWarper(0.7), processors.TopKLogitsWarper(12), processors.TopPLogitsWarper(0.8)]
    return processors.LogitsProcessorList(chain)(None, logprobs).log_softmax(1)


def test_tokens_come_with_their_logprobs_and_the_version_that_wrote_them(server, world):
    params = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}
    idle = {"top_k": -1, "min_p": None, "stop": None, "output_kind": 2, "bad_words": [], "detokenize": False}
    reply = generate(server, params | idle, model="a", request_id="r", features=None, return_token_ids=True)
    [choice], ids = reply["choices"], world.greedy("a", PROMPT, 5)
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (ids, "length", None)
    assert choice["weight_versions"] == [{"version": "a@1", "start": 0, "end": 5}]
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("generate-tokens-r", PROMPT)
    assert (reply["usage"]["total_tokens"], choice["sampling_mask"], "text" in choice) == (10, None, False)
    expected = oracle_logprobs(world.oracle("a"), PROMPT + ids)
    for entry, row in zip(choice["logprobs"]["content"], expected[4:-1], strict=True):
        values, best = (each.tolist() for each in row.topk(2))
        tops = [
            {"token_id": id, "token": f"token_id:{id}", "logprob": pytest.approx(value, abs=1e-4), "rank": rank}
            for rank, (id, value) in enumerate(zip(best, values, strict=True), 1)
        ]
        assert entry == tops[0] | {"top_logprobs": tops}
    first, *scored = reply["prompt_logprobs"]
    assert first is None
    for entry, id, row in zip(scored, PROMPT[1:], expected[:4], strict=True):
        assert next(iter(entry)) == str(id)  # prime-rl takes the first
        assert {int(key): each["logprob"] for key, each in entry.items()} == pytest.approx(
            {each: row[each].item() for each in (id, row.argmax().item())}, abs=1e-4
        )


def test_the_mask_is_what_transformers_keeps_and_a_stream_adds_up_to_the_reply(server, world):
    params = FILTERED | {"n": 3, "logprobs": 0, "logprobs_mode": "processed", "return_sampling_mask": True}
    choices = generate(server, params, model="b")["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices:
        ids = choice["token_ids"]
        rows = filtered(oracle_logprobs(world.oracle("b"), PROMPT + ids)[4:-1])
        assert choice["sampling_mask"] == [row.isfinite().nonzero()[:, 0].tolist() for row in rows]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(rows[range(6), ids].tolist(), abs=1e-4)

    text = post(server, params, model="b", stream=True, stream_options={"include_usage": True}).text
    *events, usage, done = [line.removeprefix("data: ") for line in text.split("\n\n")[:-1]]
    assert (done, json.loads(usage)["choices"], json.loads(usage)["usage"]["completion_tokens"]) == ("[DONE]", [], 18)
    for choice in choices:
        parts = [part for event in events for part in json.loads(event)["choices"] if part["index"] == choice["index"]]
        for field in "token_ids", "sampling_mask":
            assert [item for part in parts for item in part[field]] == choice[field]
        assert [each["token_id"] for part in parts for each in part["logprobs"]["content"]] == choice["token_ids"]
        assert [part["weight_versions"] for part in parts] == [None] * (len(parts) - 1) + [choice["weight_versions"]]


def test_the_other_protocols_give_the_same_mask(server, world):
    [choice] = generate(server, FILTERED | {"return_sampling_mask": True})["choices"]
    shared = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "max_new_tokens": 6, "ignore_eos": True}
    native = server.generate(input_ids=PROMPT, sampling_mask=True, seed=FILTERED["seed"], **shared)
    params = shared | {"sampling_seed": FILTERED["seed"]}
    meta = server.stream(input_ids=PROMPT, return_sampling_mask=True, sampling_params=params)[-1]["meta_info"]
    assert native["sampling_mask"] == meta["output_token_sampling_mask"] == choice["sampling_mask"]
    rows = filtered(oracle_logprobs(world.oracle(), PROMPT + choice["token_ids"])[4:-1])
    expected = rows[range(6), choice["token_ids"]].tolist()
    assert meta["output_token_sampling_logprobs"] == pytest.approx(expected, abs=1e-4)
    greedy = server.generate(input_ids=PROMPT, sampling_mask=True, max_new_tokens=3)
    assert greedy["sampling_mask"] == [[id] for id in greedy["output_ids"]]


@pytest.mark.parametrize(
    ("params", "masked"),
    [
        ({"top_k": 5}, True),
        ({"top_p": 0.9, "top_k": -1}, True),
        ({"min_p": 0.1}, True),
        ({"top_p": 1, "top_k": 0, "min_p": 0}, False),
        ({"top_k": 5, "return_sampling_mask": False}, False),
    ],
)
def test_the_flag_gives_a_mask_to_requests_that_filter(params, masked):
    settings = Settings(engine=EngineSettings(model_folder=""), model="", served_model_name="base")
    body = msgspec.convert({"token_ids": PROMPT, "sampling_params": params}, TokensBody)
    assert not translate(body, settings).options.sampling_mask
    assert translate(body, msgspec.structs.replace(settings, return_sampling_mask=True)).options.sampling_mask == masked


def test_the_flag_needs_processed_logprobs():
    result = CliRunner().invoke(app, ["serve", "model", "--return-sampling-mask"])
    assert (result.exit_code, "processed" in result.output) == (2, True)


def test_a_mask_that_the_engine_left_out_fails_the_request():
    prompt = SimpleNamespace(sampling=SamplingParams(max_new_tokens=2, sampling_mask=True), routed=None)
    assert _array_bytes(Output(1, [5], scores=[Logprob(-1, sampling_mask=bytes(8))]), prompt) == 8
    with pytest.raises(Problem, match="Set `top_k`"):
        _array_bytes(Output(1, [5], scores=[Logprob(-1)]), prompt)


def test_text_and_stops(server, world):
    z = world.tokenizer.convert_tokens_to_ids("z")
    params = {"allowed_token_ids": [z], "stop": ["zzz"], "include_stop_str_in_output": True, "logprobs": 0}
    [choice] = generate(server, params, output_mode="text")["choices"]
    assert (choice["text"], choice["token_ids"], choice["stop_reason"]) == ("zzz", [z] * 3, "zzz")
    assert [(each["token"], each["bytes"]) for each in choice["logprobs"]["content"]] == [("z", [122])] * 3
    [choice] = generate(server, {"allowed_token_ids": [EOS]})["choices"]
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == ([EOS], "stop", None)


def test_a_reply_ends_with_the_context_whatever_max_tokens_says(server):
    for params in {"max_tokens": 100}, {}:
        [choice] = generate(server, params | {"ignore_eos": True}, token_ids=[5] * 509)["choices"]
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")
    assert post(server, {"max_tokens": 1}, token_ids=[5] * 512).json()["error"]["code"] == "context_length_exceeded"


def test_chosen_tokens_are_scored_at_each_position_of_a_prompt(server, world):
    params = {"max_tokens": 0, "prompt_logprobs": 0, "prompt_logprob_start": 1}
    reply = generate(server, params | {"prompt_logprob_token_ids": [[7, -1, 9], [], [257]]}, model="a")
    table = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])))
    rows, expected = oracle_logprobs(world.oracle("a"), PROMPT), torch.full((3, 3), -torch.inf)
    expected[0, 0], expected[0, 2], expected[2, 0] = rows[1, 7], rows[1, 9], rows[3, 257]
    torch.testing.assert_close(torch.from_numpy(table), expected, atol=1e-4, rtol=0)
    assert [entry is None for entry in reply["prompt_logprobs"]] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("params", "body", "status", "named"),
    [
        ({"thinking_token_budget": 0}, {}, 400, "sampling_params.thinking_token_budget"),
        ({"trace_decode_token_ids": [5]}, {}, 400, "trace_decode_token_ids"),
        ({"model": "a"}, {}, 400, "sampling_params.model"),
        ({"temprature": 1}, {}, 400, "temprature"),
        ({"logprobs": -1}, {}, 400, "logprobs"),
        ({"min_tokens": 3, "max_tokens": 2}, {}, 400, "min_tokens"),
        ({"prompt_logprob_token_ids": [[5]]}, {}, 400, "Send 4"),
        ({"prompt_logprob_token_ids": [[5], [5], [5], [-2]]}, {}, 400, "prompt_logprob_token_ids"),
        ({"prompt_logprob_token_ids": [[5] * 1024] + [[]] * 4096}, {"token_ids": [5] * 4098}, 400, "padded"),
        ({"prompt_logprob_start": 1}, {}, 400, "prompt_logprob_start"),
        ({}, {"features": {"mm_hashes": {}}}, 400, "features"),
        ({}, {"kv_transfer_params": {"do_remote_decode": True}}, 400, "kv_transfer_params"),
        ({}, {"output_mode": "derender"}, 400, "output_mode"),
        ({}, {"token_ids": []}, 400, "token_ids"),
        ({}, {"token_ids": [258]}, 400, "258"),
        ({}, {"model": "nobody"}, 404, "nobody"),
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(server, params, body, status, named):
    reply = post(server, params, **body)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (status, True), reply.text


@pytest.mark.soak
def test_the_logprobs_of_chosen_tokens_are_bounded_in_one_reply(server):
    reply = post(server, {"logprob_token_ids": [5] * 1024, "n": 16, "max_tokens": 257, "ignore_eos": True})
    assert (reply.status_code, "4,194,304 logprobs" in reply.json()["error"]["message"]) == (422, True)


def test_trl_finds_the_route_by_a_get(server):
    assert server.http.get(PATH).status_code == 405
