"""Small bodies that ask for a great deal."""

import json
import shutil

import pytest

from loramux.app.api.serving.admission import MAX_NAMED_TOKENS
from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.prompts import check_prompt_logprobs
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.common.errors import Problem
from loramux.app.common.sampling_params import SamplingParams

MESSAGES = [{"role": "user", "content": "x"}]
CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 30_000})}}
CHAT, COMPLETIONS, LONG = "/v1/chat/completions", "/v1/completions", "x" * 200_000
REFUSALS = {
    "objects": (CHAT, {"messages": MESSAGES, "metadata": [{}] * 100_000}, 413, "arrays and objects"),
    "in strings": (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL] * 4}]}, 413, "arrays and objects"),
    "stop ids": (COMPLETIONS, {"prompt": ["x"] * 256, "stop_token_ids": [5] * 5000}, 400, "1,280,000 ids"),
    "bias": (COMPLETIONS, {"prompt": ["x"] * 256, "logit_bias": dict.fromkeys(range(5000), 1)}, 400, "1,280,000 ids"),
    "stop": ("/generate", {"prompt": "x", "stop": "s" * 1025}, 400, "1024"),
    "grammar": (COMPLETIONS, {"prompt": ["x"] * 512, "n": 2, "regex": LONG}, 400, "102,400,000 bytes"),
    "choices": (COMPLETIONS, {"prompt": "x", "guided_choice": [LONG] * 6}, 400, "--max-grammar-bytes"),
    "rid": ("/generate", {"text": "x", "rid": LONG}, 400, "rid"),
    "echo": (CHAT, {"messages": [{"role": "assistant", "content": LONG}], "echo": True, "n": 64}, 400, "to repeat"),
    "full text": (
        "/",
        {"inputs": LONG, "parameters": {"truncate": 5, "return_full_text": True, "best_of": 64, "do_sample": True}},
        422,
        "to repeat",
    ),
    "streamed": (
        COMPLETIONS,
        {"prompt": ["x" * 499] * 25, "max_tokens": 0, "prompt_logprobs": 20, "stream": True},
        400,
        "262,500 logprobs",
    ),
    "digits": (COMPLETIONS, {"prompt": ["x"] * 64, "n": int("9" * 4299)}, 400, "$.n"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_it_is_refused_by_name(server, case):
    route, body, status, named = REFUSALS[case]
    reply = server.http.post(route, json=body)
    assert (reply.status_code, named in reply.text) == (status, True), reply.text[:500]


def test_what_is_just_within_is_served(server):
    body = {"prompt": "x", "max_new_tokens": 1, "n": 2, "stop": "s" * 1024}
    assert len(server.generate(**body, stop_token_ids=[5] * MAX_NAMED_TOKENS)) == 2
    params = {"max_new_tokens": 0, "json_schema": json.dumps({"examples": [[]] * 30_000})}
    assert len(server.generate(text=["x"] * 4, sampling_params=params)) == 4  # one schema counts once


def test_a_grammar_is_refused_before_it_has_grown(server, world):
    """In this format each parameter repeats the $defs, which here would come to 100 MB."""
    folder = shutil.copytree(world.root / "a", world.root / "xml")
    (folder / "chat_template.jinja").write_text("{# <tool_call><function=<parameter= #}{{ tools[0].function.name }}")
    server.add("xml", folder)
    defined = {"d": {"type": "integer", "title": "x" * 100_000}}
    parameters = {"properties": {f"p{n}": {"$ref": "#/$defs/d"} for n in range(1000)}, "$defs": defined}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    reply = server.http.post(
        CHAT, json={"model": "xml", "messages": MESSAGES, "tools": tools, "tool_choice": "required"}
    )
    size = int(reply.json()["error"]["message"].split()[4])
    assert 1 << 20 < size < (1 << 20) + 150_000
    server.http.delete("/admin/adapters/xml")


def test_prompt_logprobs_count_for_each_prompt_and_not_for_its_choices():
    def check(prompts):
        request = GenerationRequest(input=[], adapters=[], options=Options(n=128))
        sampling = SamplingParams(max_new_tokens=1, prompt_logprobs=True, top_logprobs=20)
        check_prompt_logprobs([Prompt(request, [5] * 2**17, sampling, None, 258, [], None, 0, "")] * prompts)

    check(1)
    with pytest.raises(Problem, match="5,505,024 logprobs"):
        check(2)
