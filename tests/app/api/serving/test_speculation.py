"""A server with --speculate beside one without, in every protocol."""

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.support.engine.speculation import LETTERS
from tests.support.server.serving import ADMIN_KEY, scrape, serve

REGEX = "(ab c){12}xyz"
ASKED = {"prompt": "ab cab c", "adapter_id": "a", "max_new_tokens": 60, "logprobs": True}


@pytest.fixture(scope="module")
def guessing(world):
    with serve(world.model, "--speculate", 6, "--adapter", f"a={world.root / 'a'}") as server:
        yield server


def accepted(server):
    return scrape(server)("loramux_accepted_tokens_total", adapter="a")


@pytest.mark.parametrize(
    "more",
    [
        {"logit_bias": {LETTERS[0]: 50}, "max_new_tokens": 23},
        {"logit_bias": {LETTERS[0]: 50}, "stop": ["a" * 17]},
        {"logit_bias": {LETTERS[0]: 12, LETTERS[1]: 7}, "temperature": 1.0, "seed": 3, "frequency_penalty": 0.05},
        {"regex": REGEX, "temperature": 1.0, "seed": 1},
    ],
    ids=["length", "stop string", "sampled", "regex"],
)
def test_replies_and_streams_are_the_same(server, guessing, more):
    expected, before = server.generate(**ASKED | more), accepted(guessing)
    whole, events = guessing.generate(**ASKED | more), guessing.stream(**ASKED | more)
    for field in "text", "output_ids", "finish_reason":
        assert whole[field] == expected[field]
    assert "".join(event["text"] for event in events) == expected["text"]
    streamed = [logprob for event in events for logprob in event["output_logprobs"]]
    assert whole["output_logprobs"] == pytest.approx(expected["output_logprobs"], abs=1e-3) == streamed
    counts = [reply["usage"]["accepted_tokens"] for reply in (whole, events[-1])]
    assert 0 == expected["usage"]["accepted_tokens"] < sum(counts) == accepted(guessing) - before
    assert max(counts) < len(expected["output_ids"])
    assert scrape(guessing)("loramux_guessed_tokens_total") >= accepted(guessing)


def test_other_protocols_stream_several_tokens_a_step(guessing):
    bias, text = {LETTERS[0]: 50}, "a" * 30
    with openai.OpenAI(base_url=f"{guessing.url}/v1", api_key=ADMIN_KEY, max_retries=0) as client:
        asked = {"model": "a", "max_tokens": 30, "logit_bias": bias, "stream_options": {"include_usage": True}}
        messages = [{"role": "user", "content": "x"}]
        *chunks, last = client.chat.completions.create(messages=messages, logprobs=True, stream=True, **asked)
        choices = [chunk.choices[0] for chunk in chunks]
        assert "".join(each.delta.content or "" for each in choices) == text
        assert [entry.token for each in choices if each.logprobs for entry in each.logprobs.content] == list(text)
        assert last.usage.completion_tokens == 30 > last.usage.accepted_tokens > 15

        *chunks, last = client.completions.create(prompt="x", logprobs=1, stream=True, **asked)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == list(range(30))
        assert last.usage.accepted_tokens > 15

    before, params = accepted(guessing), {"max_new_tokens": 30, "logit_bias": bias}
    last = guessing.stream(text="x", lora_path="a", sampling_params=params, return_logprob=True)[-1]
    assert (last["text"], len(last["meta_info"]["output_token_logprobs"])) == (text, 30)
    assert accepted(guessing) > before

    before, regex = accepted(guessing), {"type": "regex", "value": REGEX}
    with InferenceClient(base_url=guessing.url, api_key=ADMIN_KEY) as hub:
        asked = {"adapter_id": "a", "grammar": regex, "stop": ["cx"], "max_new_tokens": 60}
        events = list(hub.text_generation("ab cab c", details=True, stream=True, **asked))
    assert [event.token.text for event in events] == list(events[-1].generated_text) == list("ab c" * 12 + "x")
    assert accepted(guessing) > before
