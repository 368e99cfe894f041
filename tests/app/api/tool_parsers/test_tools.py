"""Tool calls and reasoning in each family's format, through the real `openai` package."""

import json
import random
import shutil

import jsonschema
import openai
import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import get_json_schema, render_jinja_template

from tests.support.adapters.actors import (
    ACTORS,
    ASKED,
    CLOCK,
    OSLO,
    PARAMETERS,
    RIGA,
    WEATHER,
    ask,
    make_actor,
    parts,
    prompt_ids,
    prompt_of,
    results_of,
)
from tests.support.models.tiny import EOS
from tests.support.server.agents import turns_for_agents

RECITED = {  # reasoning, content and calls
    "llama": (None, None, [OSLO]),
    "qwen": ("Two cities.", "One moment.", [OSLO, RIGA]),
    "qwen-xml": (None, None, [OSLO]),
    "mistral": (None, None, [OSLO, RIGA]),
    "mistral-args": ("One city.", None, [OSLO]),
    "gemma": ("One city.", None, [OSLO]),
    "deepseek": (None, "One moment.", [OSLO, RIGA]),
    "deepseek-3.1": (None, None, [OSLO]),
    "glm": (None, None, [OSLO, RIGA]),
    "glm-xml": (None, None, [OSLO]),
    "phi": (None, None, [OSLO, RIGA]),
    "granite": (None, None, [OSLO, RIGA]),
    "taught": (None, None, [OSLO]),
}


@pytest.fixture(scope="module", autouse=True)
def actors(server, world):
    for name, actor in ACTORS.items():
        server.add(name, make_actor(world.model, world.root / name, *actor))
    yield
    for name in ACTORS:
        server.http.delete(f"/admin/adapters/{name}")


@pytest.mark.parametrize("model", ACTORS)
def test_a_free_turn_is_split_and_can_be_sent_back(client, model):
    (choice,) = ask(client, model=model, temperature=0)
    reasoning, content, calls, finish = parts(choice)
    assert (reasoning, content, [json.loads(arguments) for _, arguments in calls]) == RECITED[model]
    assert ({name for name, _ in calls}, finish) == ({"weather"}, "tool_calls")

    assert turns_for_agents(client, model) == [RECITED[model]] * 2

    results = results_of(choice.message)
    assert len({result["tool_call_id"] for result in results}) == len(calls)
    prompt = prompt_of(client, model=model, messages=[*ASKED["messages"], choice.message, *results], tools=[CLOCK])
    before, _, after = prompt.partition("(assistant)")
    assert '"clock"' in before and after.count("weather") == len(calls)
    assert all(result["content"] in after for result in results)
    assert '\\"city' not in prompt and "'city'" not in prompt  # neither quoted twice nor in Python's spelling


@pytest.mark.soak
@pytest.mark.parametrize("model", ACTORS)
def test_any_reply_can_be_sent_back(client, model):
    """Cut at each token, on its script and off it, and followed by results, by a user's message, or by both."""
    rng, more = random.Random(model), {"role": "user", "content": "Go on."}
    for cut in range(1, len(ACTORS[model][1]) + 1):
        request = {"model": model, "max_tokens": cut, "seed": cut, "temperature": rng.choice([0, 0, 0.6])}
        request |= {"tool_choice": rng.choice(["auto", "auto", "required"])}
        (choice,) = ask(client, **request, extra_body={"separate_reasoning": rng.random() < 0.8})
        results = results_of(choice.message)
        following = rng.choice([results or [more], [more], [*results, more]])
        prompt = prompt_of(client, model=model, messages=[*ASKED["messages"], choice.message, *following], tools=[])
        said = [name for name, _ in parts(choice)[2]] + [message["content"] for message in following]
        assert all(prompt.count(text) >= said.count(text) for text in said), (request, prompt)


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "{city: 1}", '{"a": "\\ud800"}', "[" * 500])
def test_arguments_that_are_no_object_reach_the_template_whole(client, arguments):
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
    body = {"messages": [*ASKED["messages"], {"role": "assistant", "tool_calls": [call]}]}
    for model, shown in ("qwen", json.dumps({"invalid_json": arguments})), ("deepseek", arguments):
        ids = client.post("/tokenize", body=body | {"model": model}, cast_to=object)["tokens"]
        assert shown in client.post("/detokenize", body={"model": model, "tokens": ids}, cast_to=object)["prompt"]


def oracle_ids(world, model, messages, tools=None):
    tokenizer = AutoTokenizer.from_pretrained(world.root / model)
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]


def history(*arguments, content=None):
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in calls]
    return [*ASKED["messages"], {"role": "assistant", "content": content, "tool_calls": calls}, *results]


@pytest.mark.parametrize(("model", "content"), [("deepseek", None), ("deepseek-3.1", "Wait.")])
def test_arguments_stay_text_for_a_template_that_takes_them_so(client, server, world, model, content):
    messages = history('{"city":"Tromsø"}', '{ "city": "Riga" }', content=content)
    # `apply_chat_template` would first drop a null `content`, and DeepSeek-V3's template shows calls only with one.
    (text,), _ = render_jinja_template([messages], chat_template=ACTORS[model][0])
    expected = AutoTokenizer.from_pretrained(world.root / model).encode(text, add_special_tokens=False)
    assert prompt_ids(client, model=model, messages=messages, tools=[]) == expected
    native = server.generate(adapter_id=model, messages=messages, max_new_tokens=1)
    assert native["usage"]["prompt_tokens"] == len(expected)


def test_two_calls_become_two_turns_for_a_template_that_takes_one(client, world):
    user, both, first, second = history(OSLO, RIGA, content="")
    one, two = (both | {"tool_calls": [call]} for call in both["tool_calls"])
    expected = oracle_ids(world, "llama", [user, one, first, two, second], [CLOCK])
    assert prompt_ids(client, model="llama", messages=[user, both, second, first], tools=[CLOCK]) == expected


def multiply(a: int, b: int | None = None) -> int:
    """Multiplies.

    Args:
        a: One.
        b: Another.

    Returns:
        The product.
    """


@pytest.mark.parametrize("model", ["qwen", "granite", "taught"])
def test_tools_that_may_not_be_called_give_transformers_prompt(client, world, model):
    tools = [get_json_schema(multiply), {"function": {"strict": False, "name": "clock"}, "type": "function"}]
    expected = oracle_ids(world, model, ASKED["messages"], tools)
    assert prompt_ids(client, model=model, tools=tools, tool_choice="none") == expected
    body = ASKED | {"model": model, "tools": tools, "tool_choice": "none"}
    assert client.post("/tokenize", body=body, cast_to=object)["tokens"] == expected


@pytest.mark.parametrize(("model", "tools"), [("glm", [WEATHER]), ("phi", json.dumps([WEATHER["function"]]))])
def test_a_template_that_reads_tools_from_a_message_gets_them_there(client, world, model, tools):
    for system in [], [{"role": "system", "content": "Be brief."}]:
        carrier = {"role": "system", "content": "Be brief." if system else "", "tools": tools}
        expected = oracle_ids(world, model, [carrier, *ASKED["messages"]])
        assert prompt_ids(client, model=model, messages=system + ASKED["messages"], tools=[WEATHER]) == expected


def test_each_named_template_has_its_own_format_and_forms(client, server, world):
    templates = {"default": ACTORS["taught"][0], "tool_use": ACTORS["phi"][0], "other": ACTORS["qwen"][0]}
    server.add("named", make_actor(world.model, world.root / "named", templates, ACTORS["phi"][1]))
    (choice,) = ask(client, model="named", temperature=0)
    assert [json.loads(arguments) for _, arguments in parts(choice)[2]] == [OSLO, RIGA]
    request = {"model": "named", "messages": history(OSLO)}
    assert "(assistant)<|tool_call|>[" in prompt_of(client, **request, tools=[CLOCK])
    assert "(user)<tool_response>" in prompt_of(client, **request, tools=[])
    other = {"chat_template_kwargs": {"chat_template": "other"}}
    assert "(assistant)<tool_call>{" in prompt_of(client, **request, tools=[CLOCK], extra_body=other)
    server.http.delete("/admin/adapters/named")


def test_a_bare_value_gets_the_type_that_the_schema_gives(client, server, world):
    turn = ["<tool_call>", "\n<function=board>\n<parameter=gate>\n1", "2\n</parameter>\n</function>\n", "</tool_call>"]
    server.add("gate", make_actor(world.model, world.root / "gate", ACTORS["qwen-xml"][0], turn))
    defined = {"text": {"type": "string", "enum": ["7", "12"]}, "count": {"type": "integer"}}
    for kind, value in ("text", "12"), ("count", 12):
        reference = {"$ref": f"#/$defs/{kind}"}
        for gate in (
            reference,
            {"allOf": [reference], "description": "A gate"},
            {"anyOf": [reference, {"type": "null"}]},
            {"oneOf": [{"const": value}, {"const": "none"}, {"const": 3}]},
            {"enum": [value, "A", 1]},
            {"type": [defined[kind]["type"], "boolean"]},
        ):
            schema = {"properties": {"gate": gate}, "required": ["gate"], "$defs": defined}
            tools = [{"type": "function", "function": {"name": "board", "parameters": schema}}]
            (choice,) = ask(client, model="gate", tools=tools, temperature=0)
            assert parts(choice)[2:] == ([("board", json.dumps({"gate": value}))], "tool_calls"), gate
        schema["properties"]["gate"] = {"allOf": [reference, {"enum": ["12", 12]}]}
        (choice,) = ask(client, model="gate", tools=tools, tool_choice="required", parallel_tool_calls=False, seed=0)
        assert parts(choice)[2] == [("board", json.dumps({"gate": value}))]
    server.http.delete("/admin/adapters/gate")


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


@pytest.mark.parametrize("model", ["qwen-xml", "mistral-args", "gemma", "deepseek-3.1", "glm", "glm-xml"])
def test_a_strict_tool_holds_a_free_turn_to_its_schema(client, model):
    """They would ask for Oslo."""
    narrow = PARAMETERS | {"properties": PARAMETERS["properties"] | {"city": {"enum": ["Riga"]}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": narrow, "strict": True}}]
    request = ASKED | {"model": model, "tools": tools, "parallel_tool_calls": False, "temperature": 0}
    (choice,) = client.chat.completions.create(**request).choices
    assert [json.loads(arguments)["city"] for _, arguments in parts(choice)[2]] == ["Riga"]


def test_a_format_that_is_not_known_can_only_be_forced(client, server, world):
    folder = shutil.copytree(world.root / "a", world.root / "odd")
    (folder / "chat_template.jinja").write_text("Call {{ tools | tojson }} in Morse code.")
    server.add("odd", folder)
    with pytest.raises(openai.BadRequestError, match="does not write tool calls"):
        ask(client, model="odd")
    (choice,) = ask(client, model="odd", tools=[CLOCK], tool_choice="required", seed=0)
    assert [(name, json.loads(arguments)) for name, arguments in parts(choice)[2]] == [("clock", {})]
    server.http.delete("/admin/adapters/odd")


def test_one_call_is_kept_if_parallel_ones_are_not_wanted(client):
    (choice,) = ask(client, model="qwen", temperature=0, parallel_tool_calls=False)
    assert [json.loads(arguments) for _, arguments in parts(choice)[2]] == [OSLO]


def test_with_tool_choice_none_a_call_is_text(client):
    (choice,) = ask(client, model="qwen", temperature=0, tool_choice="none")
    assert parts(choice) == ("Two cities.", "".join(ACTORS["qwen"][1][4:]).lstrip(), [], "stop")


def test_a_call_that_is_cut_short_says_so(client):
    (choice,) = ask(client, model="llama", temperature=0, max_tokens=4)
    assert parts(choice) == (None, None, [("weather", '{"city": "Os')], "length")


@pytest.mark.parametrize("answer", ["yes", "C:\\"])
def test_reasoning_stays_free_before_a_constrained_answer(client, answer):
    (choice,) = ask(client, model="qwen", temperature=0, tool_choice="none", extra_body={"guided_choice": [answer]})
    assert parts(choice) == ("Two cities.", answer, [], "stop")


@pytest.mark.parametrize(
    ("model", "budget", "reasoning"), [("qwen", 2, "Two ci"), ("mistral-args", 1, None), ("gemma", 2, "One ci")]
)
def test_a_thinking_token_budget_cuts_only_the_reasoning(client, model, budget, reasoning):
    (choice,) = ask(client, model=model, temperature=0, extra_body={"thinking_token_budget": budget})
    thought, content, calls, _ = parts(choice)
    assert (thought, content, [json.loads(arguments) for _, arguments in calls]) == (reasoning, *RECITED[model][1:])


def test_template_variables_reach_the_template(client):
    def prompt_tokens(**extra):
        return client.chat.completions.create(model="qwen", **ASKED, max_tokens=1, extra_body=extra).usage.prompt_tokens

    thinking = prompt_tokens()
    assert prompt_tokens(chat_template_kwargs={"enable_thinking": False}) == thinking + 2
    assert prompt_tokens(reasoning_effort="none") == thinking + 2
