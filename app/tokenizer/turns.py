"""Messages grouped so that each call stays with its results."""

from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def turns(messages: list[Message]) -> list[list[Message]]:
    """Each is a message, and the tools' results that follow it."""
    grouped: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and grouped:
            grouped[-1].append(message)
        else:
            grouped.append([message])
    return grouped


def call_by_call(message: Message, results: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """A message for each call, with its results. The first keeps the text and the reasoning."""
    if not (calls := message.get("tool_calls")):
        yield message, results
        return
    places = {call["id"]: n for n, call in enumerate(calls) if "id" in call}
    answers: list[list[Message]] = [[] for _ in calls]
    for n, result in enumerate(results):
        answers[places.get(result.get("tool_call_id"), min(n, len(calls) - 1))].append(result)
    for n, call in enumerate(calls):
        yield ({"role": message["role"], "content": ""} if n else message) | {"tool_calls": [call]}, answers[n]
