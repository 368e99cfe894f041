"""Harmony, gpt-oss's format for conversations: its marks, and messages in the form that its chat template takes."""

from collections.abc import Iterator
from typing import Any

START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ENDINGS = "<|return|>", "<|call|>"  # of a turn. Some copies of the model name only the first as an EOS

Message = dict[str, Any]


def is_harmony(template: object) -> bool:
    return all(mark in str(template) for mark in (START, CHANNEL, MESSAGE))


def described(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template fails on a tool with no description."""
    return [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]


def arranged(messages: list[Message]) -> list[Message]:
    """The template would drop every system message but a first, and every call of a message but its first."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        elif message["role"] != "system":
            turns.append([message])
    system = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    return system + [message for first, *results in turns for message in _call_by_call(first, results)]


def _call_by_call(message: Message, results: list[Message]) -> Iterator[Message]:
    """A result is taken to be that of the call before it. Beside a call, there can be reasoning or text, not both."""
    calls, reasoning = message.get("tool_calls"), message.get("reasoning_content")
    if not calls:
        yield message | ({"thinking": reasoning} if reasoning else {})
        yield from results
        return
    thinking = "\n\n".join(filter(None, (reasoning, message["content"])))
    places = {call["id"]: n for n, call in enumerate(calls) if "id" in call}
    answers: list[list[Message]] = [[] for _ in calls]
    for n, result in enumerate(results):
        answers[places.get(result.get("tool_call_id"), min(n, len(calls) - 1))].append(result)
    for n, call in enumerate(calls):
        yield {"role": message["role"], "content": "", "thinking": "" if n else thinking, "tool_calls": [call]}
        yield from answers[n]
