"""Harmony, gpt-oss's format for conversations: its marks, and messages in the form that its chat template takes."""

from typing import Any

from loramux.app.tokenizer.turns import Message, call_by_call, turns

START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ENDINGS = "<|return|>", "<|call|>"  # of a turn. Some copies of the model name only the first as an EOS
THOUGHT = f"{CHANNEL}analysis{MESSAGE}"


def is_harmony(template: object) -> bool:
    return all(mark in str(template) for mark in (START, CHANNEL, MESSAGE))


def described(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template fails on a tool with no description."""
    return [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]


def arranged(messages: list[Message]) -> list[Message]:
    """The template would drop every system message but a first, and every call of a message but its first."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    done = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    for first, *results in turns([message for message in messages if message["role"] != "system"]):
        for message, answers in call_by_call(first, results):
            done += [_reply(message) if message["role"] == "assistant" else message, *answers]
    return done


def _reply(message: Message) -> Message:
    """The template refuses a channel's header within a text. Beside a call, it takes reasoning or text, not both."""
    content, thoughts = message["content"], [message.get("reasoning_content")]
    if content.startswith(THOUGHT):  # as `separate_reasoning: false` leaves it
        thought, _, content = content.removeprefix(THOUGHT).partition(END)
        thoughts.append(thought)
    if "tool_calls" in message:
        content, thoughts = "", [*thoughts, content]
    thinking = _without_headers("\n\n".join(filter(None, thoughts)))
    return message | {"content": _without_headers(content)} | ({"thinking": thinking} if thinking else {})


def _without_headers(text: str) -> str:
    return text.replace(THOUGHT, "\n").replace(f"{CHANNEL}final{MESSAGE}", "\n")
