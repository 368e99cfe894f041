"""Tool calls and reasoning in each family's format, through the real `openai` package."""

import json

import jsonschema
import pytest

from tests.app.api.actors import ACTORS, OSLO, RIGA, make_actor
from tests.tiny import EOS

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Riga"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASKED = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [WEATHER, CLOCK]}
RECITED = {  # reasoning, content and calls
    "llama": (None, None, [OSLO]),
    "qwen": ("Two cities.", "One moment.", [OSLO, RIGA]),
    "qwen-xml": (None, None, [OSLO]),
    "mistral": (None, None, [OSLO, RIGA]),
    "mistral-args": ("One city.", None, [OSLO]),
    "gemma": ("One city.", None, [OSLO]),
}


@pytest.fixture(scope="module", autouse=True)
def actors(server, world):
    for name, actor in ACTORS.items():
        server.add(name, make_actor(world.model, world.root / name, *actor))
    yield
    for name in ACTORS:
        server.http.delete(f"/admin/adapters/{name}")


def parts(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None) or None, message.content or None, calls, choice.finish_reason


def ask(client, **request):
    """The choices, once the client's own way of adding up a stream has given the same."""
    whole = client.chat.completions.create(**ASKED | request).choices
    with client.chat.completions.stream(**ASKED | request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    assert list(map(parts, streamed)) == list(map(parts, whole))
    return whole


@pytest.mark.parametrize("model", ACTORS)
def test_a_free_turn_is_split_and_can_be_sent_back(client, model):
    (choice,) = ask(client, model=model, temperature=0)
    reasoning, content, calls, finish = parts(choice)
    assert (reasoning, content, [json.loads(arguments) for _, arguments in calls]) == RECITED[model]
    assert ({name for name, _ in calls}, finish) == ({"weather"}, "tool_calls")

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in choice.message.tool_calls]
    assert len({result["tool_call_id"] for result in results}) == len(calls)
    again = ASKED | {"model": model, "messages": [*ASKED["messages"], choice.message, *results]}
    ids = client.chat.completions.create(**again, max_tokens=1, extra_body={"return_token_ids": True}).prompt_token_ids
    prompt = client.post("/detokenize", body={"model": model, "tokens": ids}, cast_to=object)["prompt"]
    assert '"clock"' in prompt and "weather" in prompt.partition("(assistant)")[2] and "(tool)Wet" in prompt
    assert '\\"city' not in prompt  # the arguments are an object again


@pytest.mark.parametrize("model", [*ACTORS, "a"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=len)
def test_a_forced_call_fits_its_tool(client, server, model, choice):
    """These models write noise, but for the grammar. The last has no format of its own."""
    texts = ["</think>", "[/THINK]", "<channel|>", "\t", " ", "\n", "\r"]
    marks = {"model": model, "prompt": texts, "add_special_tokens": False}
    *closers, tab, space, newline, back = server.http.post("/tokenize", json=marks).json()["tokens"]
    bias = {EOS: 1} | {ids[0]: 8 for ids in closers if len(ids) == 1} | dict.fromkeys(tab + space + newline + back, -9)
    request = ASKED | {"model": model, "tool_choice": choice, "n": 2, "seed": 1, "logit_bias": bias}
    with client.chat.completions.stream(**request) as stream:
        replies = stream.until_done().current_completion_snapshot.choices
    for _, content, calls, finish in map(parts, replies):
        assert (content, finish, bool(calls)) == (None, "tool_calls", True)
        assert choice == "required" or [name for name, _ in calls] == ["weather"]
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), {"weather": PARAMETERS, "clock": {"const": {}}}[name])


@pytest.mark.parametrize("model", ["qwen-xml", "mistral-args", "gemma"])
def test_a_strict_tool_holds_a_free_turn_to_its_schema(client, model):
    """They would ask for Oslo."""
    narrow = PARAMETERS | {"properties": PARAMETERS["properties"] | {"city": {"enum": ["Riga"]}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": narrow, "strict": True}}]
    request = ASKED | {"model": model, "tools": tools, "parallel_tool_calls": False, "temperature": 0}
    (choice,) = client.chat.completions.create(**request).choices
    assert [json.loads(arguments)["city"] for _, arguments in parts(choice)[2]] == ["Riga"]


def test_one_call_is_kept_if_parallel_ones_are_not_wanted(client):
    (choice,) = ask(client, model="qwen", temperature=0, parallel_tool_calls=False)
    assert [json.loads(arguments) for _, arguments in parts(choice)[2]] == [OSLO]


def test_without_tools_a_call_is_text(client):
    (choice,) = ask(client, model="qwen", temperature=0, tool_choice="none")
    assert parts(choice) == ("Two cities.", "".join(ACTORS["qwen"][1][4:]).lstrip(), [], "stop")


def test_a_call_that_is_cut_short_says_so(client):
    (choice,) = ask(client, model="llama", temperature=0, max_tokens=4)
    assert parts(choice) == (None, None, [("weather", '{"city": "Os')], "length")


@pytest.mark.parametrize("answer", ["yes", "C:\\"])
def test_reasoning_stays_free_before_a_constrained_answer(client, answer):
    (choice,) = ask(client, model="qwen", temperature=0, tool_choice="none", extra_body={"guided_choice": [answer]})
    assert parts(choice) == ("Two cities.", answer, [], "stop")


def test_template_variables_reach_the_template(client):
    def prompt_tokens(**extra):
        return client.chat.completions.create(model="qwen", **ASKED, max_tokens=1, extra_body=extra).usage.prompt_tokens

    thinking = prompt_tokens()
    assert prompt_tokens(chat_template_kwargs={"enable_thinking": False}) == thinking + 2
    assert prompt_tokens(reasoning_effort="none") == thinking + 2
