"""A grammar for a whole turn, so that reasoning stays free while the answer or the calls after it are constrained."""

import json
from dataclasses import dataclass
from typing import Any

from loramux.app.api.answers import Answer
from loramux.app.api.assistant.formats import ARGS, CALL_ID, CallFormat, Thinking, Tool, branches, takes_text
from loramux.app.api.constraints import JSON_LAYOUT
from loramux.app.api.limits import check_grammar
from loramux.app.api.translation import not_supported
from loramux.app.grammar.matcher import lark_regex
from loramux.app.settings import Settings
from loramux.app.text.codec import Codec

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
ANNOTATIONS = {"type", "title", "description", "default", "examples"}
TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Calls:
    tools: dict[str, Tool]
    required: bool
    parallel: bool


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_plain_boolean(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "boolean" and schema.keys() <= ANNOTATIONS


class TurnGrammar:
    def __init__(self, codec: Codec, settings: Settings) -> None:
        self._mark = codec.lark_literal
        self._settings = settings
        self._rules: list[str] = []
        self._size = 0

    def build(self, thinking: Thinking | None, answer: Answer, calls: Calls | None, format: CallFormat | None) -> str:
        if not (calls and format):
            body = self._answer(answer)
        elif calls.required:
            body = self._calls(calls, format)
        elif answer:
            body = f"({self._answer(answer)} | {self._calls(calls, format)})"
        elif format.opener:
            body = f"({TEXT} | {self._calls(calls, format, self._up_to(format.opener))})"
        else:
            body = rf"(/\s*([^{{\s](?s:.*))?/ | {self._calls(calls, format)})"
        if thinking:
            thought = rf"{self._up_to(thinking.closer)} /\n{{1,2}}/?"
            body = f"{thought} {body}" if thinking.opened else f"({self._mark(thinking.opener)} {thought})? {body}"
        return self._whole(body)

    def _whole(self, body: str) -> str:
        return "\n".join([f"start: {body}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        return self._define(f"rule{len(self._rules)}", body, options)

    def _define(self, name: str, body: str, options: str = "") -> str:
        self._size += len(body)
        check_grammar(self._size, self._settings)  # as it grows, since each parameter can repeat all the $defs
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _up_to(self, mark: str) -> str:
        """Any text, and then the mark."""
        literal = self._mark(mark)
        return f"{TEXT} {literal}" if literal.startswith("<[") else self._rule(f"{TEXT} {literal}", "[lazy]")

    def _answer(self, answer: Answer) -> str:
        if answer.regex is not None:
            return self._rule(lark_regex(answer.regex))
        return self._json(answer.json_schema or {}, strict=True)

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        options = {"x-guidance": JSON_LAYOUT | {"lenient": not strict}}
        return self._rule(f"%json {json.dumps(options | schema, ensure_ascii=False)}")

    def _calls(self, calls: Calls, format: CallFormat, first_opener: str | None = None) -> str:
        call = self._rule(" | ".join(self._call(tool, format) for tool in calls.tools.values()))
        if not format.opener:
            return call  # Llama's template refuses a turn with two
        opener = self._mark(format.opener)
        if format.body == "array":
            first, more, end = f'" "? "[" {call}', f'", " {call}', '"]"'
        elif format.body == "args":
            first, more, end = call, f"{opener} {call}", ""
        else:
            first = rf'"\n" {call} "\n" {self._mark(format.closer)}'
            more, end = rf'"\n" {opener} {first}', r'"\n"?'
        return " ".join([first_opener or opener, first, f"({more})*" if calls.parallel else "", end])

    def _call(self, tool: Tool, format: CallFormat) -> str:
        if format.body == "xml":
            return f'{quoted(f"<function={tool.name}>" + chr(10))} {self._parameters(tool)} "</function>"'
        arguments = self._arguments(tool)
        if format.body == "args":
            id = f"({self._mark(CALL_ID)} /[0-9A-Za-z]{{9}}/)?"
            return f"{quoted(tool.name)} {id} {self._mark(ARGS)} {arguments}"
        head = quoted(f'{{"name": "{tool.name}", "{format.arguments_key}": ')
        id = r'/, "id": "[0-9A-Za-z]{9}"/?' if format.body == "array" else ""
        return f'{head} {arguments} {id} "}}"'

    def _arguments(self, tool: Tool) -> str:
        return self._json({"type": "object"} | (tool.parameters or NO_PARAMETERS), bool(tool.strict))

    def _parameters(self, tool: Tool) -> str:
        whole, parts = tool.parameters or {}, []
        listed = whole.get("required")
        required = {key for key in listed if isinstance(key, str)} if isinstance(listed, list) else set()
        for key, schema in tool.properties.items():
            value = self._text_value(tool, key, schema) if takes_text(schema) else None
            if value is None:
                shared = {name: whole[name] for name in ("$defs", "definitions") if name in whole}
                value = self._json(shared | (schema if isinstance(schema, dict) else {}), bool(tool.strict))
                if is_plain_boolean(schema):  # some of these models have learnt Python's spelling
                    value = f'({value} | "True" | "False")'
                value += r' "\n</parameter>"'
            optional = "" if key in required else "?"
            parts.append(f"({quoted(f'<parameter={key}>' + chr(10))} {value} {quoted(chr(10))}){optional}")
        return " ".join(parts)

    def _text_value(self, tool: Tool, key: str, schema: dict[str, Any]) -> str:
        choices = schema.get("enum")
        if isinstance(choices, list) and choices:
            texts = (choice if isinstance(choice, str) else json.dumps(choice) for choice in choices)
            return "(" + " | ".join(quoted(f"{text}\n</parameter>") for text in texts) + ")"
        keywords = {word for part in (schema, *branches(schema)) if takes_text(part) for word in part}
        if tool.strict and (narrowing := keywords - ANNOTATIONS - {"anyOf", "oneOf"}):
            detail = (
                f"This model writes strings bare in its tool calls, so `{min(narrowing)[:40]}` cannot be enforced on "
                f"{key[:100]!r} of {tool.name!r}. Remove it, or `strict`."
            )
            raise not_supported(detail)
        return self._up_to("</parameter>")
