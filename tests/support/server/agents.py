"""An adapter that recites a tool loop, and what chat completions make of it, for the protocols of agents."""

import json
import shutil
from contextlib import contextmanager

from tests.support.adapters.actors import CUE, make_actor
from tests.support.models.tiny import make_tokenizer

ANSWER_CUE = "<|answer|>"
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}({{ m.role }})"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}{% if messages[-1].role == 'tool' or enable_thinking is false %}"
    f"{ANSWER_CUE}{{% else %}}{CUE}{{% endif %}}{{% endif %}}"
)
CALLING = [
    *("<think>", "\nTwo ci", "ties.\n", "</think>", "\n\nOne mom", "ent.\n", "<tool_call>"),
    *('\n{"name": "weather", "arguments": {"city', '": "Oslo"}}\n</tool_'),
    *('call>\n<tool_call>\n{"name": "weather", "arguments": {"city": "Ri', 'ga"}}\n', "</tool_call>"),
]
ANSWERING = ["Wet in ", "both."]
THOUGHT, REMARK, ANSWER, CALLS = "Two cities.", "One moment.", "Wet in both.", [{"city": "Oslo"}, {"city": "Riga"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Riga"]}}, "required": ["city"]}
CLOSED_SCHEMA = SCHEMA | {"additionalProperties": False}
FUNCTION = {"name": "weather", "description": "Rain.", "parameters": SCHEMA}
UNWRITABLE = {"const": "abcd~"}  # for the adapter of `failing_agent`, which then fails in mid-stream


def make_agent(world, folder, calling=CALLING, template=TEMPLATE):
    """It writes `calling`, and after a tool's result the answer."""
    turns = [*calling, "</s>", ANSWER_CUE, *ANSWERING]
    return make_actor(world.model, folder, template, turns, marks=["</s>", ANSWER_CUE])


@contextmanager
def registered(server, id, folder):
    server.add(id, folder)
    try:
        yield id
    finally:
        server.http.delete(f"/admin/adapters/{id}")


def failing_agent(server, world):
    """It may write no token that has a tilde."""
    banned = [id for token, id in make_tokenizer().get_vocab().items() if "~" in token]
    folder = shutil.copytree(world.root / "a", world.root / "no-tilde", dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    return registered(server, "no-tilde", folder)


def weather_in(city):
    return f"Wet {city}"


def chat_loop(client, model, function=FUNCTION):
    """The reasoning, text, calls, and tokens in and out, of each of the loop's two turns."""
    messages, turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}], []
    for _ in range(2):
        tools = [{"type": "function", "function": function}]
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools, temperature=0)
        message, usage = reply.choices[0].message, reply.usage
        calls = {call.id: json.loads(call.function.arguments) for call in message.tool_calls or []}
        reasoning = message.reasoning_content or ""
        turns.append([reasoning, message.content, [*calls.values()], usage.prompt_tokens, usage.completion_tokens])
        results = ({"role": "tool", "tool_call_id": id, "content": weather_in(**each)} for id, each in calls.items())
        messages += [message, *results]
    assert [turn[:3] for turn in turns] == [[THOUGHT, REMARK, CALLS], ["", ANSWER, []]]
    return turns


def turns_for_agents(client, model):
    """The reasoning, text and calls of a free turn, from /v1/responses and from /v1/messages."""
    asked, said = {"model": model, "temperature": 0}, [{"role": "user", "content": "Rain?"}]
    response = client.responses.create(**asked, input=said, tools=[{"type": "function", **FUNCTION}])
    thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
    calls = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
    asked |= {"messages": said, "max_tokens": 50, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    blocks = client.post("/messages", body=asked | {"thinking": {"type": "adaptive"}}, cast_to=object)["content"]
    texts = ["".join(block.get(key, "") for block in blocks) or None for key in ("thinking", "text")]
    inputs = [block["input"] for block in blocks if "input" in block]
    return [("".join(thoughts) or None, response.output_text or None, calls), (*texts, inputs)]


def named_events(reply):
    """The JSON of a stream's events, each of which must be named for its type."""
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    events = []
    for frame in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
