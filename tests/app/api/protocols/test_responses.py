"""/v1/responses through the real `openai` package, against chat completions and the package's own types."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.server.agents import (
    ANSWER,
    CALLING,
    CLOSED_SCHEMA,
    FUNCTION,
    THOUGHT,
    UNWRITABLE,
    chat_loop,
    failing_agent,
    named_events,
    weather_in,
)

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOL = {"type": "function", **FUNCTION}
ASKED = {"model": "agent", "input": "Rain?", "tools": [TOOL], "temperature": 0}
pytestmark = pytest.mark.usefixtures("agent")


def checked_events(server, body):
    events = named_events(server.http.post("/v1/responses", json=body | {"stream": True}))
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def comparable(output):
    """Without ids, and without logprobs' values, which a cached prefix changes in their last digits."""
    return json.loads(json.dumps(output), object_hook=lambda each: each | {"id": 0, "call_id": 0, "logprob": 0})


def respond(server, **fields):
    """The whole reply, once a stream has been found to build the same items, one after the other."""
    body = ASKED | fields
    reply = server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    *events, last = checked_events(server, body)[2:]
    whole, items = reply.json(), last["response"]["output"]
    assert (last["type"], comparable(items)) == (f"response.{whole['status']}", comparable(whole["output"]))
    assert [event["output_index"] for event in events] == sorted(event["output_index"] for event in events)
    for index, item in enumerate(items):
        own = [event for event in events if event["output_index"] == index]
        steps = " ".join(event["type"].removeprefix("response.") for event in own)
        inner = r"(\w+\.delta )*\w+\.done"
        inner = inner if item["type"] == "function_call" else f"content_part.added {inner} content_part.done"
        assert re.fullmatch(f"output_item.added {inner} output_item.done", steps), steps
        assert own[-1]["item"] == item and {event["item_id"] for event in own[1:-1]} == {item["id"]}
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        deltas = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == part["text"]
        assert [each for event in deltas for each in event.get("logprobs", [])] == part.get("logprobs", [])
    return Response.model_validate_json(reply.text, strict=True)


def prompt_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"model": "agent", "messages": messages} | fields).json()["count"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_agrees_with_chat(client, agent, stream):
    items, turns = [{"role": "user", "content": "Rain?"}], []
    for _ in range(2):
        request = ASKED | {"input": items, "instructions": "Be brief."}
        if stream:
            with client.responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**request)
        calls = {item.call_id: json.loads(item.arguments) for item in response.output if item.type == "function_call"}
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        usage = response.usage
        turns.append([reasoning, response.output_text, [*calls.values()], usage.input_tokens, usage.output_tokens])
        items += response.output
        items += [{"type": "function_call_output", "call_id": id, "output": weather_in(**calls[id])} for id in calls]
    assert turns == chat_loop(client, agent)
    assert usage.input_tokens_details.cached_tokens >= turns[0][3] - 16


def test_a_turn_is_its_items_in_order_wherever_it_is_cut(server):
    response = respond(server, store=True, metadata={"run": "7"})
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (response.status, response.store, response.metadata) == ("completed", False, {"run": "7"})
    assert (response.adapter["id"], response.usage.output_tokens_details.reasoning_tokens) == ("agent", 3)
    last = {}
    for cut in range(len(CALLING)):
        response = respond(server, max_output_tokens=cut)
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        last[cut] = [(item.type, item.status) for item in response.output[-1:]]
        assert server.http.post("/v1/responses/input_tokens", json=ASKED | {"input": sent_back(response)}).is_success
    assert last[0] == [] and last[2] == [("reasoning", "incomplete")] and last[5] == [("message", "incomplete")]
    assert last[8] == last[10] == [("function_call", "incomplete")] and last[9] == [("function_call", "completed")]


def sent_back(response):
    return [{"role": "user", "content": "Rain?"}, *(item.model_dump() for item in response.output)]


def test_sampled_text_and_logprobs_are_those_of_chat(server, client):
    shared = {"model": "a", "temperature": 1, "top_logprobs": 2}
    extra = {"seed": 5, "ignore_eos": True, "top_k": 50}
    chat = client.chat.completions.create(
        **shared, messages=[{"role": "user", "content": "Rain?"}], max_tokens=12, logprobs=True, extra_body=extra
    ).choices[0]
    (part,) = respond(server, **shared, **extra, tools=[], max_output_tokens=12).output[0].content
    assert part.text == chat.message.content
    for ours, theirs in zip(part.logprobs, chat.logprobs.content, strict=True):
        assert (ours.bytes, len(ours.top_logprobs)) == (theirs.bytes, 2)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


def test_logprobs_are_those_of_the_text_alone(server):
    for fields, tokens in ({}, ["\n\nOne mom", "ent.\n"]), ({"reasoning": {"effort": "none"}}, ["Wet in ", "both."]):
        response = respond(server, include=["message.output_text.logprobs"], **fields)
        (message,) = [item for item in response.output if item.type == "message"]
        assert [each.token for each in message.content[0].logprobs] == tokens


def test_the_choice_of_tools_is_obeyed(server):
    def calls(**fields):
        output = respond(server, reasoning={"effort": "none"}, **fields).output
        return [(item.namespace, item.name) for item in output if item.type == "function_call"]

    clock = {"type": "function", "name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
    tools = [TOOL, {"type": "namespace", "name": "time", "description": "Now.", "tools": [clock]}]
    named = {"type": "function", "name": "clock", "namespace": "time"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    one = {"parallel_tool_calls": False, "max_output_tokens": 120}
    for choice in named, allowed:
        assert calls(tools=tools, tool_choice=choice, **one) == [("time", "clock")]
    assert calls(tools=[clock], tool_choice="required", **one) == [(None, "clock")]
    assert [item.type for item in respond(server, parallel_tool_calls=False).output].count("function_call") == 1
    assert "<tool_call>" in respond(server, tool_choice="none").output_text


def test_text_format_holds_the_answer_and_leaves_the_reasoning_free(server, client):
    class Switch(pydantic.BaseModel):
        on: bool

    response = respond(server, tools=[], text={"format": {"type": "json_schema", "name": "x", "schema": CLOSED_SCHEMA}})
    jsonschema.validate(json.loads(response.output_text), CLOSED_SCHEMA)
    assert response.output[0].content[0].text == THOUGHT
    assert isinstance(
        client.responses.parse(model="a", input="On?", text_format=Switch, temperature=0).output_parsed, Switch
    )
    response = respond(server, model="a", tools=[], text={"format": {"type": "json_object"}}, max_output_tokens=3)
    assert response.output_text.startswith("{")


def test_items_become_the_messages_that_any_template_takes(server, client):
    (sealed, *_) = respond(server).output
    text = [{"type": "input_text", "text": "B"}, {"type": "input_text", "text": "C"}]
    items = [
        {"type": "message", "id": "msg_1", "role": "developer", "content": text},
        *({"role": "user", "content": each} for each in "DE"),
        {"type": "reasoning", "summary": [], "encrypted_content": sealed.encrypted_content},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "F"}], "encrypted_content": "gAAAA"},
        {"type": "function_call", "call_id": "1", "namespace": "time", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": text},
        {"role": "developer", "content": "G"},
    ]
    call = {"id": "1", "function": {"name": "time.clock", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "A\nB\nC"},
        {"role": "user", "content": "D\nE"},
        {"role": "assistant", "reasoning_content": f"{THOUGHT}\nF", "tool_calls": [call]},
        {"role": "tool", "content": "B\nC"},
        {"role": "user", "content": "G"},
    ]
    counted = client.responses.input_tokens.count(model="agent", instructions="A", input=items)
    assert counted.input_tokens == prompt_tokens(server, messages)


def test_what_codex_sends_beside_its_prompt_changes_nothing(server):
    extra = {"tool_choice": "auto", "reasoning": {"summary": "auto"}, "store": False, "prompt_cache_key": "k"}
    extra |= {"include": ["reasoning.encrypted_content"]}
    extra |= {"client_metadata": {"turn_id": "t"}, "truncation": "disabled", "previous_response_id": None}
    assert comparable(respond(server, **extra).to_dict()["output"]) == comparable(respond(server).to_dict()["output"])
    assert respond(server, reasoning={"effort": "none"}).output_text == ANSWER


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported, as this server stores no"),
        ({"conversation": {"id": "conv_1"}}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`"),
        ({"input": [{"id": "msg_1"}]}, "`input[0]`, an `item_reference`"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "`call_id`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "content[0].file_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "images"),
        ({"input": [{"type": "reasoning", "encrypted_content": "loramux:é"}]}, "`input[0].encrypted_content`"),
        ({"input": []}, "empty"),
        ({"tools": [TOOL, {"type": "web_search", "external_web_access": False}]}, "`tools[1]` is `web_search`"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "custom"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "'other'"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"text": {"verbosity": "low"}}, "`text.verbosity`"),
        ({"model": "a", "tools": [], "reasoning": {"effort": "high"}}, "`reasoning.effort`"),
        ({"max_output_tokens": 1000}, "`max_output_tokens`"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(client, fields, named):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**ASKED | fields)
    assert named in caught.value.body["message"]


def test_stored_responses_and_unknown_models_are_refused(client):
    for call in client.responses.retrieve, client.responses.cancel, client.responses.delete:
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            call("resp_1")
    with pytest.raises(openai.NotFoundError, match="nobody"):
        client.responses.create(model="nobody", input="Hi")


def test_a_failure_in_mid_stream_raises_and_ends_the_response(server, client, world):
    with failing_agent(server, world) as id:
        body = {"model": id, "input": "Hi", "text": {"format": {"type": "json_schema", "schema": UNWRITABLE}}}
        *_, error, last = checked_events(server, body)
        assert (error["code"], last["type"]) == ("no_valid_token", "response.failed")
        assert last["response"]["output"][0]["status"] == "incomplete"
        with pytest.raises(openai.APIError, match=re.escape(error["message"])):
            list(client.responses.create(**body, stream=True))
