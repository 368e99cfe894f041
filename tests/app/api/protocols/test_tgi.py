"""TGI's and LoRAX's protocol, through the real `huggingface_hub`. `test_clients.py` runs LoRAX's own client."""

import json
import random
from statistics import fmean

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import UnknownError, ValidationError

from tests.support.models.tiny import EOS, oracle_logprobs
from tests.support.server.shared import API_KEY, SECOND_EOS

SCHEMA = {
    "properties": {"ok": {"type": "boolean"}},
    "type": "object",
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def hub(server):
    with InferenceClient(base_url=server.url, api_key=API_KEY) as hub:
        yield hub


def test_it_is_greedy_by_default_and_details_are_pefts(hub, world):
    reply = hub.text_generation(
        "Hello", adapter_id="a", max_new_tokens=12, details=True, decoder_input_details=True, top_n_tokens=2
    )
    ids, details = world.tokenizer.encode("Hello"), reply.details
    expected = world.greedy("a", ids, 12)
    assert not {EOS, SECOND_EOS} & set(expected)
    assert reply.generated_text == world.tokenizer.decode(expected, skip_special_tokens=True)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, None)
    table, tokens = oracle_logprobs(world.oracle("a"), ids + expected), details.prefill + details.tokens
    assert [token.id for token in tokens] == ids + expected
    assert [token.logprob for token in tokens] == [
        None,
        *(pytest.approx(table[n, token.id].item(), abs=1e-3) for n, token in enumerate(tokens[1:])),
    ]
    assert [[top["id"] for top in row] for row in details.top_tokens] == table[5:-1].topk(2).indices.tolist()


def test_a_stream_adds_up_to_the_whole(hub):
    finishes = set()
    for seed in range(8):
        stop = random.Random(seed).sample([chr(code) for code in range(33, 127)], 3)
        request = {
            "prompt": "x",
            "adapter_id": "b",
            "do_sample": True,
            "seed": seed,
            "stop": stop,
            "max_new_tokens": 30,
        }
        whole = hub.text_generation(**request, details=True)
        *earlier, last = events = list(hub.text_generation(**request, details=True, stream=True))
        assert "".join(hub.text_generation(**request, stream=True)) == whole.generated_text == last.generated_text
        assert "".join(event.token.text for event in events if not event.token.special) == whole.generated_text
        assert [(e.token.id, e.token.text) for e in events] == [(t.id, t.text) for t in whole.details.tokens]
        assert not any(event.details or event.generated_text for event in earlier)
        assert (last.details.finish_reason, last.details.seed) == (whole.details.finish_reason, seed)
        assert whole.generated_text.endswith(tuple(stop)) == (last.details.finish_reason == "stop_sequence")
        finishes.add(last.details.finish_reason)
    assert finishes == {"length", "eos_token", "stop_sequence"}


def test_best_of_returns_the_likeliest(hub):
    details = hub.text_generation("x", best_of=3, do_sample=True, max_new_tokens=5, details=True).details
    best, *others = (fmean(t["logprob"] for t in s.tokens) for s in (details, *details.best_of_sequences))
    assert len(others) == 2 and best >= max(others)


def test_truncate_keeps_the_end_and_the_full_text_keeps_all(hub):
    short = hub.text_generation("yz", max_new_tokens=5)
    assert hub.text_generation("wxyz", max_new_tokens=5, truncate=3, return_full_text=True) == "wxyz" + short


def test_a_grammar_is_kept_to(hub):
    assert hub.text_generation("x", grammar={"type": "regex", "value": "yes|no"}) in ("yes", "no")
    text = hub.text_generation("x", grammar={"type": "json", "value": SCHEMA}, do_sample=True, seed=0)
    assert set(json.loads(text)) == {"ok"}


def test_chat_needs_no_model_and_takes_the_hubs_response_format(hub):
    request = {"messages": [{"role": "user", "content": "Hi"}], "seed": 0, "max_tokens": 200}
    request["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    whole = hub.chat_completion(**request)
    assert (whole["adapter"], set(json.loads(whole.choices[0].message.content))) == (None, {"ok"})
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in hub.chat_completion(**request, stream=True))
    assert streamed == whole.choices[0].message.content
    assert hub.chat_completion(**request, model="a")["adapter"]["id"] == "a"


def test_the_client_finds_the_servers_health_and_limits(server):
    hub = InferenceClient(server.url, provider="hf-inference", api_key=API_KEY)  # it refuses these calls without
    assert hub.health_check()
    assert hub.get_endpoint_info()["max_total_tokens"] == 512


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameters", "error", "named"),
    [
        ({"adapter_id": "nobody"}, UnknownError, "nobody"),
        ({"max_new_tokens": 600}, ValidationError, "max_new_tokens"),
        ({"typical_p": 0.5}, ValidationError, "typical_p"),
        ({"watermark": True}, ValidationError, "watermark"),
        ({"frequency_penalty": 0.5}, ValidationError, "divide frequencies"),
        ({"best_of": 2}, ValidationError, "best_of"),
        ({"temperature": -1}, ValidationError, "temperature"),
    ],
)
def test_errors_are_the_clients_own(hub, parameters, error, named, stream):
    with pytest.raises(error, match=named):
        hub.text_generation("x", **parameters, stream=stream)


def test_each_route_has_its_shape(server):
    text = server.generate(prompt="x", adapter_id="a", max_new_tokens=9)["text"]
    nothing = {"merged_adapters": None, "frequency_penalty": 0.0, "apply_chat_template": False}
    body = {"inputs": "x", "parameters": {"adapter_id": "a", "max_new_tokens": 9} | nothing}
    assert server.generate(**body) == {"generated_text": text}
    assert server.http.post("/", json=body).json() == [{"generated_text": text}]
    *_, last, rest = server.http.post("/generate_stream", json=body).text.split("\n\n")
    assert (json.loads(last.removeprefix("data: "))["generated_text"], rest) == (text, "")


@pytest.mark.parametrize(
    ("parameters", "routes", "named"),
    [
        ({"merged_adapters": {"ids": ["a", "b"], "weights": [1, 1]}}, ["/", "/embed", "/tokenize"], "`adapters`"),
        ({"presence_penalty": 1}, ["/generate"], "count the prompt"),
        ({"apply_chat_template": True}, ["/generate_stream"], "apply_chat_template"),
    ],
)
def test_what_would_give_another_result_than_loraxs_is_refused(server, parameters, routes, named):
    for route in routes:
        refusal = server.http.post(route, json={"inputs": "x", "parameters": parameters})
        assert (refusal.status_code, refusal.json()["error_type"]) == (422, "validation")
        assert named in refusal.json()["error"]
