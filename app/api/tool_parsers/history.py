"""A chat in the form that its template takes. What the template shows rightly as it was sent is left as it is."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from loramux.app.api.tool_parsers.capabilities import Capabilities, capabilities
from loramux.app.api.tool_parsers.formats import PLAIN, CallFormat, call_format, template_of
from loramux.app.api.tool_parsers.writing import written_calls, written_result, written_tools
from loramux.app.tokenizer import harmony
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.turns import Message, call_by_call, turns


def fitted(chat: Chat, tokenizer: ModelTokenizer) -> Chat:
    """May render the template, and so block."""
    if not (chat.tools or any(map(_needs_care, chat.messages))):
        return chat
    template = template_of(tokenizer, chat)
    if harmony.is_harmony(template):  # which the tokenizer arranges
        return replace(chat, messages=[_with_calls(message, as_text=False) for message in chat.messages])
    can, format = capabilities(tokenizer, chat), call_format(template) or PLAIN
    return _with_tools(replace(chat, messages=_history(chat.messages, can, format)), can, format)


def _needs_care(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message or _is_empty_reply(message)


def _history(sent: list[Message], can: Capabilities, format: CallFormat) -> list[Message]:
    messages: list[Message] = []
    grouped = turns(sent)
    for n, (first, *results) in enumerate(grouped):
        following = grouped[n + 1][0]["role"] if n + 1 < len(grouped) else None
        if first["role"] == "tool":  # the chat begins with it
            first = _result(first, can, format)
        elif _is_empty_reply(first) and not can.empty_reply and following:
            first = first | {"content": " "}
        apart = format.body == "line" or (can.arguments and not can.parallel_calls)
        for message, answers in call_by_call(first, results) if apart and results else [(first, results)]:
            messages += _calling(message, bool(answers) or following != "user", can, format)
            messages += [_result(answer, can, format) for answer in answers]
        if results and following == "user" and can.result_role and not can.user_after_result:
            messages.append({"role": "assistant", "content": " "})
    disguised = not can.result_role and any(message["role"] == "tool" for message in sent)
    return list(_users_joined(messages)) if disguised else messages


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _calling(message: Message, answered: bool, can: Capabilities, format: CallFormat) -> list[Message]:
    if not (calls := message.get("tool_calls")):
        return [message]
    rest, text = {key: value for key, value in message.items() if key != "tool_calls"}, message["content"]
    pairs = [(call["function"]["name"], call["text"]) for call in calls]
    if format.body == "line" and not can.arguments:  # GLM's templates write `metadata` after the role
        return [rest] * bool(text) + [{"role": rest["role"], "metadata": name, "content": each} for name, each in pairs]
    if (
        can.arguments
        and (can.calls_with_text or not text)
        and (can.parallel_calls or len(calls) == 1)
        and (can.unanswered_calls or answered)
    ):
        return [_with_calls(message, can.arguments == "text") | ({} if can.calls_with_text else {"content": None})]
    return [rest | {"content": _joined(text, written_calls(pairs, format), "\n" * (format.body == "object"))}]


def _with_calls(message: Message, as_text: bool) -> Message:
    """With their arguments in one form only."""
    calls = [call.copy() for call in message.get("tool_calls", ())]
    for call in calls:
        text = call.pop("text")
        call["function"] = call["function"] | ({"arguments": text} if as_text else {})
    return message | ({"tool_calls": calls} if calls else {})


def _result(message: Message, can: Capabilities, format: CallFormat) -> Message:
    if can.result_role:
        return message | {"role": "observation" if format.body == "line" else can.result_role}
    if isinstance(content := message["content"], str):
        content = written_result(content)
    return {"role": "user", "content": content}


def _users_joined(messages: list[Message]) -> Iterator[Message]:
    """Results have become a user's messages, and templates with no role for them want the roles to alternate."""
    for is_user, run in groupby(messages, lambda message: message["role"] == "user"):
        group = list(run)
        contents = [message["content"] for message in group]
        if not is_user or len(group) == 1:
            yield from group
        elif all(isinstance(content, str) for content in contents):
            yield {"role": "user", "content": "\n".join(contents)}
        else:
            yield {"role": "user", "content": [part for content in contents for part in _parts(content)]}


def _with_tools(chat: Chat, can: Capabilities, format: CallFormat) -> Chat:
    if not chat.tools or (can.tools is None and not chat.may_call):
        return chat
    tools = [tool | {"function": can.tool_defaults | tool["function"]} for tool in chat.tools]
    chat = replace(chat, tools=tools) if can.tool_defaults else chat
    if can.tools == "variable":
        return chat
    first, *rest = chat.messages
    if first["role"] != "system" and (can.tools or can.system):
        first, rest = {"role": "system", "content": ""}, chat.messages
    if can.tools == "message":
        first = first | {"tools": chat.tools}
    elif can.tools == "message_text":
        first = first | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
    elif can.tools is None:
        first = first | {"content": _joined(first["content"], written_tools(tools, format), "\n\n")}
    return replace(chat, messages=[first, *rest])


def _joined(content: str | list[Any], text: str, gap: str) -> str | list[Any]:
    if isinstance(content, list):
        return content + _parts(gap + text)
    return content + gap + text if content else text


def _parts(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
