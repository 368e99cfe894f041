"""Fields that other servers take in more forms than their documents give, or that only steer their scheduling."""

import json

import pytest

from tests.support.models.tiny import oracle_logprobs

IDS = [0, 50, 60]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_of_completions_may_be_a_boolean(client, world, stream):
    def logprobs(value):
        reply = client.completions.create(
            model="a", prompt=IDS, max_tokens=1, temperature=0, logprobs=value, stream=stream
        )
        return (next(iter(reply)) if stream else reply).choices[0].logprobs

    best = oracle_logprobs(world.oracle("a"), IDS)[-1].max().item()
    given = logprobs(True)
    assert given.token_logprobs == list(given.top_logprobs[0].values()) == pytest.approx([best], abs=1e-3)
    assert logprobs(False) is None


@pytest.mark.parametrize("stream", [False, True])
def test_sglangs_hints_change_nothing(server, client, world, stream):
    expected = world.greedy("a", IDS, 3)
    params = {"temperature": 0, "max_new_tokens": 3, "stream_interval": 2}
    body = {"input_ids": IDS, "lora_path": "a", "sampling_params": params, "routing_key": "k", "stream": stream}
    text = server.http.post("/generate", json=body).text
    assert json.loads(text.split("\n\n")[-3].removeprefix("data: ") if stream else text)["output_ids"] == expected

    hints = {"routing_key": "k", "stream_interval": 2, "return_token_ids": True}
    reply = client.completions.create(
        model="a", prompt=IDS, max_tokens=3, temperature=0, stream=stream, extra_body=hints
    )
    assert [id for each in (reply if stream else [reply]) for id in each.choices[0].token_ids] == expected
