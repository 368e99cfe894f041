"""Holds Gemma 4's calls to their tools' schemas. llguidance can do that only for JSON, which these are not."""

import json
from typing import Any

from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import QUOTE, CallFormat, Tool
from loramux.app.api.tool_parsers.grammar import NO_PARAMETERS, TurnGrammar, quoted
from loramux.app.api.tool_parsers.parameters import ANNOTATIONS, resolved
from loramux.app.common.errors import not_supported

ANY_KEY = r'/[^\s:<}"][^:<}]*/'
LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS = {  # that are enforced for each type
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": set(),
    "number": LIMITS,
    "integer": LIMITS,
    "boolean": set(),
    "null": set(),
}
NEUTRAL = ANNOTATIONS | {"$defs", "definitions", "$schema"}


class GemmaGrammar(TurnGrammar):
    def _calls(self, calls: Calls, format: CallFormat, first_opener: str | None = None) -> str:
        tools = " | ".join(f"{quoted(f'call:{tool.name}')} {self._arguments(tool)}" for tool in calls.tools.values())
        opener, call = self._mark(format.opener), self._rule(f"({tools}) {self._mark(format.closer)}")
        return f"{first_opener or opener} {call}" + f" ({opener} {call})*" * calls.parallel

    def _arguments(self, tool: Tool) -> str:
        """A rule for each part of the schema. They wait in a list, so references may be deep or circular."""
        self._tool, self._prefix = tool, f"part{len(self._rules)}"
        self._root = (tool.parameters or NO_PARAMETERS) | {"type": "object"}
        self._names: dict[int, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._anything: dict[str, Any] = {}
        start = self._name(self._root)
        for part in self._parts:  # which grows meanwhile
            self._define(self._name(part), self._body(part))
        return start

    def _name(self, schema: Any) -> str:
        if schema is False:
            self._passed_over({"false"})
        schema = schema if schema and isinstance(schema, dict) else self._anything
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._prefix}_{len(self._names)}"
            self._parts.append(schema)
        return self._names[id(schema)]

    def _passed_over(self, keywords: set[str]) -> None:
        if self._tool.strict and keywords:
            raise not_supported(
                f"This model does not write its tool calls in JSON, so `{min(keywords)[:40]}` cannot be enforced where "
                f"{self._tool.name!r} has it. Remove it, or `strict`."
            )

    def _body(self, schema: dict[str, Any]) -> str:
        own = schema.keys() - NEUTRAL
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and isinstance(choices, list):
            self._passed_over(own - {"const", "enum"})
            return " | ".join(map(self._literal, choices))
        if isinstance(reference := schema.get("$ref"), str):
            self._passed_over(own - {"$ref"})
            return self._name(self._target(reference))
        if (branches := schema.get("anyOf") or schema.get("oneOf")) and isinstance(branches, list):
            self._passed_over(own - {"anyOf"})
            return " | ".join(map(self._name, branches))
        listed = schema.get("type") or ("object" if "properties" in schema else list(KEYWORDS))
        types = [each for each in KEYWORDS if each in (listed if isinstance(listed, list) else [listed])]
        self._passed_over(own.difference(*(KEYWORDS[each] for each in types)) if types else {"type"})
        return " | ".join(self._typed(schema, each) for each in types or KEYWORDS)

    def _target(self, reference: str) -> Any:
        found = resolved(reference, self._root)
        self._passed_over({"$ref"} if found is None else set())
        return found

    def _literal(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._mark(QUOTE)} {quoted(value) if value else ''} {self._mark(QUOTE)}"
        if isinstance(value, list):
            members = [self._name({"const": each}) for each in value]
        elif isinstance(value, dict):
            members = [f"{quoted(f'{key}:')} {self._name({'const': each})}" for key, each in value.items()]
        else:
            return quoted(json.dumps(value))
        return ('"[" {} "]"' if isinstance(value, list) else '"{{" {} "}}"').format(' "," '.join(members))

    def _typed(self, schema: dict[str, Any], kind: str) -> str:
        if kind == "string":
            return f"{self._mark(QUOTE)} {self._up_to(QUOTE)}"
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if kind == "array":
            least, most = (n if isinstance(n := schema.get(key), int) else None for key in ("minItems", "maxItems"))
            return f'"[" {"" if most == 0 else _listed(self._name(schema.get("items")), least or 0, most)} "]"'
        limits = {key: schema[key] for key in sorted(LIMITS) if key in schema}
        return self._json(limits | {"type": kind}, bool(self._tool.strict))

    def _members(self, schema: dict[str, Any]) -> str:
        """By their keys' order in the alphabet, in which the chat template writes them."""
        properties, listed, others = (schema.get(key) for key in ("properties", "required", "additionalProperties"))
        required = {key for key in listed if isinstance(key, str)} if isinstance(listed, list) else set()
        members = dict.fromkeys(required, others) | (properties if isinstance(properties, dict) else {})
        if not members:
            return "" if others is False else _listed(f'({ANY_KEY} ":" {self._name(others)})', 0, None)
        first = later = ""  # the members from one on, with none before them and with some
        for n, key in enumerate(sorted(members, key=lambda key: (key.lower(), key), reverse=True)):
            member, name = f"{quoted(f'{key}:')} {self._name(members[key])}", f"{self._name(schema)}_{n}"
            optional = key not in required
            self._define(f"{name}f", f"{member} {later}" + (f" | {first}" if optional and first else ""))
            self._define(f"{name}l", f'("," {member}){"?" * optional} {later}')
            first, later = f"{name}f", f"{name}l"
        return first if required else f"{first}?"


def _listed(item: str, least: int, most: int | None) -> str:
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
    return f"({item} {more}){'' if least > 0 else '?'}"
