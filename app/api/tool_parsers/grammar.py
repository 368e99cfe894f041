"""A grammar for a whole turn, so that reasoning stays free while the answer or the calls after it are constrained."""

import json
import re
from dataclasses import dataclass
from typing import Any

from loramux.app.api.limits import check_grammar
from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import (
    ARGS,
    CALL_BEGIN,
    CALL_END,
    CALL_ID,
    SEPARATOR,
    CallFormat,
    Thinking,
    Tool,
)
from loramux.app.common.settings import Settings
from loramux.app.engine.structured_output.matcher import lark_regex
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
TEXT = "/(?s:.*)/"
# Without a bound, a model that would rather not go on can write blanks until its tokens run out.
JSON_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


@dataclass(frozen=True)
class Constraint:
    """What the reply's text must match. At most one is set."""

    json_schema: dict[str, Any] | None = None
    regex: str | None = None

    def __bool__(self) -> bool:
        return self.json_schema is not None or self.regex is not None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class TurnGrammar:
    """Builds a turn's grammar in llguidance's Lark, for calls whose arguments are JSON."""

    def __init__(self, tokenizer: ModelTokenizer, settings: Settings) -> None:
        self._mark = tokenizer.lark_literal
        self._settings = settings
        self._rules: list[str] = []
        self._size = 0

    def build(
        self, thinking: Thinking | None, answer: Constraint, calls: Calls | None, format: CallFormat | None
    ) -> str:
        if not (calls and format):
            body = self._answer(answer)
        elif calls.required:
            body = self._calls(calls, format)
        elif answer:
            body = f"({self._answer(answer)} | {self._calls(calls, format)})"
        elif format.body == "line":
            names = "|".join(re.escape(name).replace("/", r"\/") for name in calls.tools)
            self._define("PROSE", rf"{TEXT} & ~/\s*({names})\s*\n\s*\{{(?s:.*)/")
            body = f"(PROSE | {self._calls(calls, format, f'PROSE {self._mark(format.opener)}')})"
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

    def _answer(self, answer: Constraint) -> str:
        if answer.regex is not None:
            return self._rule(lark_regex(answer.regex))
        return self._json(answer.json_schema or {}, strict=True)

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        options = {"x-guidance": JSON_LAYOUT | {"lenient": not strict}}
        return self._rule(f"%json {json.dumps(options | schema, ensure_ascii=False)}")

    def _calls(self, calls: Calls, format: CallFormat, first_opener: str | None = None) -> str:
        call = self._rule(" | ".join(self._call(tool, calls, format) for tool in calls.tools.values()))
        if not format.opener:
            return call  # Llama writes one at a time
        opener, closer = self._mark(format.opener), self._mark(format.closer) if format.closer else ""
        if format.body == "array":
            first, more, end = f'" "? "[" {call}', f'", " {call}', f'"]" {closer}'
        elif format.body == "deepseek":
            first, more, end = call, rf'"\n"? {call}', closer
        elif format.body in ("args", "line"):
            first, more, end = call, f"{opener} {call}", ""
        else:
            first = f"{call} {closer}"
            more, end = rf'"\n"? {opener} {first}', r'"\n"?'
        start = first_opener or opener
        if format.body == "line":
            start = f"({first_opener})?" if first_opener else ""
        return " ".join([start, first, f"({more})*" if calls.parallel else "", end])

    def _call(self, tool: Tool, calls: Calls, format: CallFormat) -> str:
        arguments = self._arguments(tool)
        if format.body == "line":
            return f"{quoted(tool.name + chr(10))} {arguments}"
        if format.body == "args":
            id = f"({self._mark(CALL_ID)} /[0-9A-Za-z]{{9}}/)?"
            return f"{quoted(tool.name)} {id} {self._mark(ARGS)} {arguments}"
        if format.body == "deepseek":
            begin, separator, end = map(self._mark, (CALL_BEGIN, SEPARATOR, CALL_END))
            if format.fenced:
                return rf'{begin} "function" {separator} "{tool.name}\n```json\n" {arguments} "\n```" {end}'
            return f"{begin} {quoted(tool.name)} {separator} {arguments} {end}"
        head = quoted(f'{{"name": "{tool.name}", "{format.arguments_key}": ')
        if format.body == "array":
            return f'{head} {arguments} /, "id": "[0-9A-Za-z]{{9}}"/? "}}"'
        line = r'"\n"' if format.opener else ""
        return f'{line} {head} {arguments} "}}" {line}'

    def _arguments(self, tool: Tool) -> str:
        return self._json({"type": "object"} | (tool.parameters or NO_PARAMETERS), bool(tool.strict))
