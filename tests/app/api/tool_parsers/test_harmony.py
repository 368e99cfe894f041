"""gpt-oss's format: the parser on text alone, and whole turns through the real `openai` package."""

import json
import random

import jsonschema
import openai
import pytest

from loramux.app.api.tool_parsers.harmony import HarmonyParser
from loramux.app.tokenizer.harmony import CHANNEL, CONSTRAIN, END, ENDINGS, MARKS, MESSAGE, START
from tests.support.adapters.actors import (
    ASKED,
    OSLO,
    PARAMETERS,
    WEATHER,
    ask,
    make_actor,
    parts,
    prompt_of,
    results_of,
)
from tests.support.server.agents import turns_for_agents
from tests.support.server.parsing import TOOLS, parse_with

OPEN, NEXT = f"{START}assistant", f"{END}{START}assistant"
THOUGHT, FINAL = f"{CHANNEL}analysis{MESSAGE}Hm.{NEXT}", f"{CHANNEL}final{MESSAGE}"
ARGUMENTS = json.dumps({"s": f"{NEXT}{FINAL}}}"})
TURNS = {  # with their reasoning, content and calls
    f"{THOUGHT}{FINAL} Yes.\n": ("Hm.", " Yes.\n", []),
    f"{THOUGHT}{THOUGHT}{CHANNEL}final {CONSTRAIN}json{MESSAGE}{{}}{END}": ("Hm.\nHm.", "{}", []),
    f"{FINAL}Write {END} last.": ("", f"Write {END} last.", []),
    f"{THOUGHT}{CHANNEL}commentary to=functions.f {CONSTRAIN}json{MESSAGE}{ARGUMENTS}": ("Hm.", "", [["f", ARGUMENTS]]),
    f"{CHANNEL}commentary{MESSAGE}So.{NEXT} to=functions.g.h{CHANNEL}commentary{MESSAGE}": ("", "So.", [["g.h", "{}"]]),
    f"{CHANNEL}analysis to=f code{MESSAGE}[1]": ("", "", [["f", "[1]"]]),
    f"{CHANNEL}analysis to=python{MESSAGE}print(1)": ("print(1)", "", []),
    f"{THOUGHT}{CHANNEL}fin": ("Hm.", "", []),
    " No header, to=you.": ("", " No header, to=you.", []),
}  # fmt: skip


def parse(pieces, header=OPEN, tools=TOOLS, separate=True):
    return parse_with(HarmonyParser(header, tools, separate), pieces)


def test_each_kind_of_turn():
    for text, expected in TURNS.items():
        assert parse([text]) == parse([OPEN + text], header="") == expected, text
    assert parse([f"es.{END}"], header=OPEN + FINAL) == ("", "es.", [])
    assert parse([f"{CHANNEL}commentary to=functions.f{MESSAGE}{{}}"], tools={}) == ("", "{}", [])
    assert parse([f"{THOUGHT}{FINAL}Yes."], separate=False) == ("", f"{CHANNEL}analysis{MESSAGE}Hm.{END}Yes.", [])


def test_where_a_turn_is_cut_changes_nothing():
    rng, scraps = random.Random(0), [*MARKS, " to=functions.f", "assistant", "analysis", "é", " ", *'{}"\\<']
    for _ in range(500):
        text = rng.choice(list(TURNS))
        for scrap in rng.choices(scraps, k=rng.randrange(6)):
            at = rng.randint(0, len(text))
            text = text[:at] + scrap + text[at + rng.randrange(3) :]
        assert parse([*text, ""]) == parse([text]), text


# It needs of its messages what the published one does, and like that has no place for the rest.
TEMPLATE = (
    "({{ reasoning_effort }}){% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}"
    "{% endfor %}{% for m in messages if m.role != 'system' or m == messages[0] %}"
    "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
    "{{ raise_exception('header') if '<|channel|>analysis<|message|>' in m.content }}"
    "<|start|>{{ m.role }}{{ m.thinking }}{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments.city }}"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# No token can come twice, so one spells out the marks that do. Only the format makes the last token an EOS.
RECITED = [CHANNEL, "analysis", MESSAGE, "One city.", END, f"{OPEN}{CHANNEL}commentary to=functions.wea", "ther "]
RECITED += [CONSTRAIN, f'json{MESSAGE}{{"city": "Os', 'lo", "metric": true}', "<|call|>", "Unheard."]


@pytest.fixture(scope="module")
def marks(server, world):
    server.add("oss", make_actor(world.model, world.root / "oss", TEMPLATE, RECITED, "assistant", MARKS + ENDINGS))
    body = {"model": "oss", "prompt": [END, "\t \n\r"], "add_special_tokens": False}
    yield server.http.post("/tokenize", json=body).json()["tokens"]
    server.http.delete("/admin/adapters/oss")


def test_a_free_turn_is_split_and_can_be_sent_back(client, marks):
    (choice,) = ask(client, model="oss", temperature=0)
    assert parts(choice) == ("One city.", None, [("weather", json.dumps(OSLO))], "tool_calls")
    assert choice.stop_reason is None
    assert turns_for_agents(client, "oss") == [("One city.", None, [OSLO])] * 2

    riga = {"id": "riga", "function": {"name": "weather", "arguments": '{"city": "Riga"}'}}
    turn = choice.message.to_dict() | {"content": "Wait."}
    results = [{"role": "tool", "tool_call_id": "riga", "content": "Dry"}, {"role": "developer", "content": "Be kind."}]
    results.insert(1, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Wet"})
    turn["tool_calls"].append(riga)
    messages = [{"role": "system", "content": "Be brief."}, *ASKED["messages"], turn, *results]
    prompt = prompt_of(client, model="oss", messages=messages, reasoning_effort="low")
    said = ["(low)weatherclock", "Be brief.\n\nBe kind.", "Rain?", "One city.\n\nWait.Oslo", "Wet", "Riga", "Dry"]
    assert sorted(said, key=prompt.index) == said
    with pytest.raises(openai.BadRequestError, match="low, medium, high"):
        prompt_of(client, model="oss", reasoning_effort="none")


@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (3, None), (4, "One city.")])
def test_a_thinking_token_budget_ends_the_analysis_and_never_a_call(client, marks, budget, reasoning):
    (choice,) = ask(client, model="oss", temperature=0, extra_body={"thinking_token_budget": budget})
    assert parts(choice) == (reasoning, None, [("weather", json.dumps(OSLO))], "tool_calls")


@pytest.mark.parametrize("separate", [True, False])
def test_any_reply_can_be_sent_back(client, marks, separate):
    for cut in range(1, len(RECITED)):
        (choice,) = ask(client, model="oss", temperature=0, max_tokens=cut, extra_body={"separate_reasoning": separate})
        messages = [*ASKED["messages"], choice.message, *results_of(choice.message), *ASKED["messages"]]
        assert ("One city." in prompt_of(client, model="oss", messages=messages)) == (cut > 3)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=len)
def test_a_forced_call_fits_its_tool(client, marks, choice):
    """Off its script, the model writes noise, but for the grammar."""
    bias = {marks[0][0]: 4} | dict.fromkeys(marks[1], -9)
    for _, content, calls, finish in map(
        parts, ask(client, model="oss", tool_choice=choice, n=3, seed=1, logit_bias=bias)
    ):
        [(name, arguments)] = calls
        assert (content, finish) == (None, "tool_calls") and (choice == "required" or name == "weather")
        jsonschema.validate(json.loads(arguments), {"weather": PARAMETERS, "clock": {"const": {}}}[name])


def test_reasoning_stays_free_before_a_constrained_answer(client, marks):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS}}
    request = {"model": "oss", "temperature": 0, "logit_bias": dict.fromkeys(marks[1], -9)}
    (choice,) = client.chat.completions.create(messages=ASKED["messages"], response_format=format, **request).choices
    reasoning, content, calls, finish = parts(choice)
    assert (reasoning, calls, finish) == ("One city.", [], "stop")
    jsonschema.validate(json.loads(content), PARAMETERS)

    messages = [*ASKED["messages"], {"role": "assistant", "content": "It is"}]
    extra = {"continue_final_message": True, "guided_choice": [" wet."]}
    (choice,) = ask(client, messages=messages, tools=[WEATHER], extra_body=extra, **request)
    assert parts(choice) == (None, " wet.", [], "stop")
