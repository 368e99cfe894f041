"""What a chat template can show of tools, calls and results, and in which form. It is found by rendering short chats.

Templates differ in this even within a family, and most leave out in silence what they do not expect.
"""

import json
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal
from weakref import WeakKeyDictionary

from loramux.app.common.errors import Problem
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.turns import Message

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
TOOL: dict[str, Any] = {"name": "probe_tool", "description": "T", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
NOTHING_SAID = {"description": "", "parameters": {"type": "object", "properties": {}}}
ARGUMENTS = {"x": "probe_value"}
SYSTEM: Message = {"role": "system", "content": "probe_system"}
USER: Message = {"role": "user", "content": "probe_user"}
NAMES, RESULTS = ("probe_first", "probe_second"), ("probe_one", "probe_two")


@dataclass
class Capabilities:
    """The defaults are those of a template that takes everything as it is sent."""

    system: bool = True  # it shows a system message
    tools: Literal["variable", "beside_system", "message", "message_text"] | None = "variable"  # where it reads them
    tool_defaults: dict[str, Any] = field(default_factory=dict)  # for the keys that it cannot do without
    empty_reply: bool = True  # it takes an assistant's message that has neither text nor calls
    arguments: Literal["object", "text"] | None = "object"  # None if it shows no `tool_calls`
    calls_with_text: bool = True  # it shows them even if `content` is not null
    parallel_calls: bool = True
    unanswered_calls: bool = True  # a user's message may follow a call
    result_role: str | None = "tool"
    user_after_result: bool = True


_probed: WeakKeyDictionary[ModelTokenizer, dict[tuple[str | None, bool], Capabilities]] = WeakKeyDictionary()


def capabilities(tokenizer: ModelTokenizer, chat: Chat) -> Capabilities:
    """Those of the template that renders this chat. Blocks the first time."""
    known, key = _probed.setdefault(tokenizer, {}), (chat.template_kwargs.get("chat_template"), bool(chat.tools))
    if key not in known:
        known[key] = Probe(tokenizer, *key).run()
    return known[key]


class Probe:
    def __init__(self, tokenizer: ModelTokenizer, name: str | None, has_tools: bool) -> None:
        """`name` and `has_tools` pick among named templates."""
        self._tokenizer, self._name, self._has_tools = tokenizer, name, has_tools

    def run(self) -> Capabilities:
        can = Capabilities()
        if not self._text([USER]):  # it needs more than messages, such as a variable, so nothing can be learnt
            return can
        can.system = self._shows([SYSTEM, USER], SYSTEM["content"])
        can.empty_reply = bool(self._text([USER, {"role": "assistant", "content": ""}, USER]))
        if self._has_tools:
            self._find_tools(can)
        self._find_results(can, self._find_calls(can))
        return can

    def _find_tools(self, can: Capabilities) -> None:
        if self._shows([USER], TOOL["name"]):
            can.tools = "variable"
        elif self._shows([SYSTEM, USER], TOOL["name"]):
            can.tools = "beside_system"
        elif self._shows([SYSTEM | {"tools": TOOLS}, USER], TOOL["name"]):
            can.tools = "message"
        else:
            as_text = self._shows([SYSTEM | {"tools": json.dumps(TOOLS)}, USER], TOOL["name"])
            can.tools = "message_text" if as_text else None
        for key, default in NOTHING_SAID.items():
            function = {other: value for other, value in TOOL.items() if other != key}
            if not self._text([USER], [{"type": "function", "function": function}]):
                can.tool_defaults[key] = default

    def _find_calls(self, can: Capabilities) -> Message:
        """Returns a reply that results can follow."""
        results = _results("tool")
        for content, as_text in product(("", None), (False, True)):
            arguments = json.dumps(ARGUMENTS) if as_text else ARGUMENTS
            one, two = (_calls(names, arguments, content) for names in (NAMES[:1], NAMES))
            if self._shows([USER, one, results[0]], NAMES[0]):
                can.arguments, can.calls_with_text = "text" if as_text else "object", content is not None
                can.parallel_calls = self._shows([USER, two, *results], *NAMES)
                can.unanswered_calls = self._shows([USER, one, USER], NAMES[0])
                return two if can.parallel_calls else one
        can.arguments = None
        return {"role": "assistant", "content": "probe_reply"}

    def _find_results(self, can: Capabilities, reply: Message) -> None:
        count = len(reply.get("tool_calls", RESULTS))
        for role in ("tool", "tool_response", "observation"):
            chat = [USER, reply, *_results(role)[:count]]
            if self._shows(chat, *RESULTS[:count]):
                can.result_role, can.user_after_result = role, bool(self._text([*chat, USER]))
                return
        can.result_role = None

    def _shows(self, messages: list[Message], *words: str) -> bool:
        text = self._text(messages)
        return all(word in text for word in words) and repr(ARGUMENTS) not in text  # Python's spelling is no JSON

    def _text(self, messages: list[Message], tools: list[dict[str, Any]] = TOOLS) -> str:
        """Empty if the template refuses."""
        try:
            return self._tokenizer.render(
                Chat(messages, tools if self._has_tools else None, {"chat_template": self._name})
            )
        except Problem as problem:
            if problem.code != "invalid_messages":
                raise
            return ""


def _calls(names: tuple[str, ...], arguments: Any, content: str | None) -> Message:
    functions = ({"name": name, "arguments": arguments} for name in names)
    calls = [{"id": f"probecal{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _results(role: str) -> list[Message]:
    return [{"role": role, "tool_call_id": f"probecal{n}", "content": text} for n, text in enumerate(RESULTS)]
