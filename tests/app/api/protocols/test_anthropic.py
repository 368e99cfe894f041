"""/v1/messages through the real `anthropic` package, against chat completions and the package's own types."""

import asyncio
import json
import re
import shutil
from types import SimpleNamespace

import anthropic
import httpx2
import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from loramux.app.api.auth.access import OPERATOR
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings
from loramux.app.fleet.ingress import Ingress
from tests.support.server.agents import (
    ANSWER,
    CALLING,
    CALLS,
    CLOSED_SCHEMA,
    REMARK,
    SCHEMA,
    TEMPLATE,
    THOUGHT,
    UNWRITABLE,
    chat_loop,
    failing_agent,
    named_events,
    registered,
    weather_in,
)
from tests.support.server.shared import API_KEY, key_of

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TOOL = {"name": "weather", "description": "Rain.", "input_schema": SCHEMA}
RAIN = {"role": "user", "content": "Rain?"}
ASKED = {"model": "agent", "messages": [RAIN], "tools": [TOOL], "max_tokens": 120}
GREEDY, THINKING = {"temperature": 0}, {"type": "enabled", "budget_tokens": 1024}
pytestmark = pytest.mark.usefixtures("agent")


@pytest.fixture(scope="module")
def sdk(server):
    with anthropic.Anthropic(base_url=server.url, api_key=API_KEY, max_retries=0) as sdk:
        yield sdk


def checked_events(server, body):
    events = named_events(server.http.post("/v1/messages", json=body | {"stream": True}))
    for event in events:
        if event["type"] != "ping":
            (pydantic.TypeAdapter(ErrorResponse) if "error" in event else EVENT).validate_json(
                json.dumps(event), strict=True
            )
    return events


def comparable(message):
    blocks = [{key: value for key, value in block.to_dict().items() if key != "id"} for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.fixture
def ask(server, sdk):
    def ask(**fields):
        """The whole reply, once the client's own way of adding up a stream has given the same."""
        body = ASKED | GREEDY | fields
        reply = server.http.post("/v1/messages", json=body)
        assert reply.status_code == 200, reply.text
        whole = Message.model_validate_json(reply.text, strict=True)
        with sdk.messages.stream(**ASKED, extra_body=body) as stream:
            assert comparable(stream.get_final_message()) == comparable(whole)
        return whole

    return ask


def tokens_in(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize(("stream", "display"), [(False, "summarized"), (True, "summarized"), (True, "omitted")])
def test_a_tool_loop_agrees_with_chat(sdk, client, agent, stream, display):
    messages, turns, stops = [RAIN], [], []
    for _ in range(2):
        request = ASKED | {"messages": messages, "system": "Be brief."}
        request |= {"thinking": {"type": "adaptive", "display": display}}
        if stream:
            with sdk.messages.stream(**request, extra_body=GREEDY) as events:
                message = events.get_final_message()
        else:
            message = sdk.messages.create(**request, extra_body=GREEDY)
        texts = ["".join(getattr(block, kind, "") for block in message.content) for kind in ("thinking", "text")]
        calls = {block.id: block.input for block in message.content if block.type == "tool_use"}
        turns.append([*texts, [*calls.values()], tokens_in(message.usage), message.usage.output_tokens])
        stops.append(message.stop_reason)
        del request["max_tokens"]
        assert sdk.messages.count_tokens(**request).input_tokens == tokens_in(message.usage)
        results = [{"type": "tool_result", "tool_use_id": id, "content": weather_in(**calls[id])} for id in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    expected = chat_loop(client, agent)
    expected[0][0] = THOUGHT if display == "summarized" else ""  # and yet the second prompt has it
    assert (turns, stops) == (expected, ["tool_use", "end_turn"])
    assert message.usage.cache_read_input_tokens >= turns[0][3] - 16


def test_events_come_in_anthropics_order_and_types(server):
    for eager in False, True:
        body = ASKED | GREEDY | {"thinking": THINKING, "tools": [TOOL | {"eager_input_streaming": eager}]}
        events = checked_events(server, body)
        steps = " ".join(event.get("delta", {}).get("type") or event["type"].split("_")[-1] for event in events)
        blocks = "(thinking_delta )+signature_delta ", "(text_delta )+", *["(input_json_delta )+"] * 2
        assert re.fullmatch(f"start {''.join(f'start {each}stop ' for each in blocks)}delta stop", steps), steps
        written = "".join(
            event["delta"]["partial_json"] for event in events if event.get("index") == 2 and "delta" in event
        )
        assert written == ('{"city": "Oslo"}' if eager else '{"city":"Oslo"}')
        assert events[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": 3}


def test_thinking_is_shown_only_if_asked_for(ask):
    assert [block.type for block in ask().content] == ["text", "tool_use", "tool_use"]
    assert ask(thinking=THINKING).content[0].thinking == THOUGHT
    assert [block.text for block in ask(thinking={"type": "disabled"}).content] == [ANSWER]


@pytest.mark.parametrize(("budget", "thoughts"), [(0, []), (2, ["Two ci"]), (3, [THOUGHT]), (5, [THOUGHT])])
def test_thinking_ends_at_its_budget_and_the_turn_goes_on(ask, budget, thoughts):
    message = ask(thinking=THINKING | {"budget_tokens": budget})
    *thinking, text, first, second = message.content
    assert ([each.thinking for each in thinking], text.text, [first.input, second.input]) == (thoughts, REMARK, CALLS)
    assert message.usage.output_tokens_details.thinking_tokens <= budget


def test_the_budget_holds_before_a_schema(ask):
    format = {"type": "json_schema", "schema": CLOSED_SCHEMA}
    thinking, text = ask(tools=[], thinking=THINKING | {"budget_tokens": 2}, output_format=format).content
    assert thinking.thinking == "Two ci"
    jsonschema.validate(json.loads(text.text), CLOSED_SCHEMA)


def test_a_template_with_no_switch_is_stopped_from_thinking_or_refused(server, world, agent_folder, ask, sdk):
    def always_thinking(id, source):
        folder = shutil.copytree(source, world.root / id)
        (folder / "chat_template.jinja").write_text(TEMPLATE + "<think>")
        return registered(server, id, folder)

    with always_thinking("pondering", agent_folder) as id:
        assert ask(model=id).usage.output_tokens_details.thinking_tokens == 2
        message = ask(model=id, thinking={"type": "disabled"})
        assert (message.usage.output_tokens_details.thinking_tokens, message.content[0].text) == (0, REMARK)
    with always_thinking("spelling", world.root / "a") as id:  # its marks are several tokens each
        asked = ASKED | {"model": id, "tools": [], "max_tokens": 3}
        assert sdk.messages.create(**asked, thinking=THINKING, extra_body=GREEDY).usage.output_tokens
        for thinking in THINKING | {"budget_tokens": 2}, {"type": "disabled"}:
            with pytest.raises(anthropic.BadRequestError, match=r"not a single token.*thinking\.budget_tokens"):
                sdk.messages.create(**asked, thinking=thinking)


def test_a_turn_that_is_cut_anywhere_is_valid_and_can_be_sent_back(ask, sdk):
    last = {}
    for cut in range(len(CALLING)):
        message = ask(max_tokens=cut, thinking=THINKING)
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", cut)
        last[cut] = message.content[-1:]
        messages = [RAIN, {"role": "assistant", "content": message.content}, RAIN]
        assert sdk.messages.count_tokens(model="agent", messages=messages).input_tokens
    assert (last[0], last[8][0].input, last[9][0].input) == ([], {"invalid_json": '{"city'}, CALLS[0])


def test_stop_sequences_and_a_full_context(ask):
    message = ask(stop_sequences=["never", "moment"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One ", "stop_sequence", "moment")
    long = [{"role": "user", "content": "~" * 470}]
    message = ask(model="a", tools=[], messages=long, max_tokens=32000, ignore_eos=True)
    assert message.stop_reason == "model_context_window_exceeded"
    assert tokens_in(message.usage) + message.usage.output_tokens == 512


def test_a_final_assistant_message_is_continued(ask, client):
    messages, extra = [RAIN, {"role": "assistant", "content": "It is"}], {"continue_final_message": True}
    chat = client.chat.completions.create(model="a", messages=messages, max_tokens=6, **GREEDY, extra_body=extra)
    message = ask(model="a", tools=[], messages=messages, max_tokens=6)
    assert message.content[0].text == chat.choices[0].message.content
    assert tokens_in(message.usage) == chat.usage.prompt_tokens
    assert ask(messages=[RAIN, {"role": "assistant", "content": ""}]).content[0].text == REMARK


def test_tool_choice_and_structured_output(ask):
    clock = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}
    one, off = {"disable_parallel_tool_use": True}, {"thinking": {"type": "disabled"}}
    for tools, choice in ([TOOL, clock], {"type": "tool", "name": "clock"}), ([clock], {"type": "any"} | one):
        assert [block.name for block in ask(tools=tools, tool_choice=choice, **off).content] == ["clock"]
    assert [block.input for block in ask(tool_choice={"type": "auto"} | one).content[1:]] == CALLS[:1]
    assert "<tool_call>" in ask(tool_choice={"type": "none"}).content[0].text
    format = {"type": "json_schema", "schema": CLOSED_SCHEMA}
    for field in {"output_config": {"format": format}}, {"output_format": format}:
        jsonschema.validate(json.loads(ask(tools=[], **field).content[0].text), CLOSED_SCHEMA)


def test_blocks_become_the_messages_that_any_template_takes(server):
    def text(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    def tool(name, **fields):
        return {"name": name, "input_schema": {}, **fields}

    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    found = [text("D"), {"type": "tool_reference", "tool_name": "found"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found, "is_error": True}
    used = [{"type": "redacted_thinking", "data": "x"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    deferred = [tool(name, defer_loading=True) for name in ("found", "added", "unseen")]
    body = {
        "model": "agent",
        "system": [text("x-anthropic-billing-header: cc_version=1;"), text("A"), text("B")],
        "tools": [tool("f", input_examples=[{}]), tool("removed"), *deferred],
        "messages": [
            {"role": "user", "content": "C"},
            {"role": "system", "content": "Cleared", "clear_at": "next_user_message"},
            {"role": "assistant", "content": used},
            {"role": "user", "content": [text("E"), result]},
            {"role": "system", "content": [text("F"), change("addition", "added"), change("removal", "removed")]},
        ],
    }
    shown = [{"name": "f", "description": "Example input: {}"}, {"name": "found"}, {"name": "added"}]
    chat = {
        "model": "agent",
        "tools": [{"type": "function", "function": each | {"parameters": {}}} for each in shown],
        "messages": [
            {"role": "system", "content": "A\nB"},
            {"role": "user", "content": "C"},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
            {"role": "tool", "content": "Error:\nD\nThe tool found is now available."},
            {"role": "user", "content": "E\nF"},
        ],
    }
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()
    assert counted == {"input_tokens": server.http.post("/tokenize", json=chat).json()["count"]}


def test_what_claude_code_sends_suits_a_model_that_cannot_reason(sdk):
    request = {"model": "a", "messages": [RAIN], "max_tokens": 3, "extra_body": GREEDY}
    message = sdk.beta.messages.create(  # which adds ?beta=true
        **request,
        betas=["context-management-2025-06-27"],
        metadata={"user_id": '{"session_id": "s"}'},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    assert message.content[0].text == sdk.messages.create(**request).content[0].text


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"name": "m"}]}, "`mcp_servers`"),
        ({"container": "c"}, "`container`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management`"),
        (user({"type": "document", "source": {}}), "document"),
        (user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}), "images"),
        (user({"type": "tool_use", "id": "1", "name": "f", "input": {}}), "`messages[0].content[0]`"),
        (user({"type": "text", "text": "~" * 600}), "prompt is too long"),
        ({"tool_choice": {"type": "tool"}}, "`name`"),
        ({"tools": [], "tool_choice": {"type": "any"}}, "`tool_choice` is 'any'"),
        ({"messages": [RAIN, {"role": "assistant", "content": "So"}], "tool_choice": {"type": "any"}}, "continues"),
        ({"model": "a", "tools": [], "thinking": THINKING}, "no reasoning for `thinking`"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(sdk, fields, named):
    with pytest.raises(anthropic.BadRequestError) as caught:
        sdk.messages.create(**ASKED, extra_body=fields)
    error = ErrorResponse.model_validate(caught.value.body, strict=True).error
    assert error.type == "invalid_request_error" and named in error.message


def test_each_status_has_anthropics_type(sdk):
    for key, fields, status, type in [
        ("wrong", {}, 401, "authentication_error"),
        (key_of("prometheus"), {}, 403, "permission_error"),
        (key_of("acme-app"), {}, 404, "not_found_error"),
        (API_KEY, {"system": "x" * (4 << 20)}, 413, "request_too_large"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            sdk.with_options(api_key=key).messages.create(**ASKED | fields)
        body = caught.value.body
        assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", type)


@pytest.mark.parametrize(
    ("deployed", "status", "type"), [(False, 503, "overloaded_error"), (True, 429, "rate_limit_error")]
)
def test_a_fleets_ingress_gives_such_errors_too(deployed, status, type):
    settings = Settings(engine=EngineSettings(model_folder=""), model="", served_model_name="", max_buffered_bytes=8)
    ingress = Ingress(settings, SimpleNamespace(deployed=deployed), None)
    ingress.buffers.take(OPERATOR, settings.max_body_bytes)  # as another open request would

    async def app(scope, receive, send):
        await ingress(scope | {"state": {"peer": SimpleNamespace()}}, receive, send)

    async def main():
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
        async with anthropic.AsyncAnthropic(
            base_url="http://localhost", api_key="k", max_retries=0, http_client=http
        ) as sdk:
            await sdk.messages.create(**ASKED)

    with pytest.raises(anthropic.APIStatusError) as caught:
        asyncio.run(main())
    assert (caught.value.status_code, ErrorResponse.model_validate(caught.value.body).error.type) == (status, type)


def test_a_failure_in_mid_stream_is_the_last_event_and_raises(server, sdk, world):
    with failing_agent(server, world) as id:
        body = ASKED | {"model": id, "tools": []}
        body |= {"output_config": {"format": {"type": "json_schema", "schema": UNWRITABLE}}}
        first, *_, last = checked_events(server, body)
        assert (first["type"], last["error"]["code"]) == ("message_start", "no_valid_token")
        with pytest.raises(anthropic.APIStatusError, match="No token can be chosen"):
            list(sdk.messages.create(**body, stream=True))
