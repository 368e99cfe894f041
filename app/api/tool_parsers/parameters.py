"""The types that a tool's schema gives its parameters. Formats that write strings bare need them to read `12`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from loramux.app.api.tool_parsers.formats import Tool
from loramux.app.common.errors import invalid

TYPES = frozenset({"string", "null", "boolean", "integer", "number", "array", "object"})
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ANNOTATIONS = {"type", "title", "description", "default", "examples"}
UNDERSTOOD = ANNOTATIONS | {"enum", "const", "$ref", "anyOf", "oneOf", "allOf", "nullable", "$defs", "definitions"}
OF_STRINGS = {"pattern", "minLength", "maxLength"}
DEEPEST, MOST_STEPS = 64, 500_000  # references can make a small schema stand for a vast one


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else TYPE_NAMES.get(type(value), "null")


def _listed(value: Any) -> tuple[str, str]:
    return type_of(value), json.dumps(value, ensure_ascii=False, sort_keys=True)


@dataclass(frozen=True)
class Allowed:
    """Any value of one of `types`, and each of `values`."""

    types: frozenset[str] = TYPES
    values: frozenset[tuple[str, str]] = frozenset()  # each is a type, and a value as JSON
    limits: frozenset[tuple[str, str]] = frozenset()  # each is a type, and a keyword that narrows it further

    def __or__(self, other: "Allowed") -> "Allowed":
        return Allowed(self.types | other.types, self.values | other.values, self.limits | other.limits)

    def __and__(self, other: "Allowed") -> "Allowed":
        values = frozenset(each for each in self.values | other.values if self._has(each) and other._has(each))
        return Allowed(self.types & other.types, values, self.limits | other.limits)

    def _has(self, value: tuple[str, str]) -> bool:
        return value[0] in self.types or value in self.values

    def fit(self, value: Any) -> int:
        """2 if it is allowed, 1 if only others of its type are, and else 0."""
        return 2 if self._has(_listed(value)) else int(any(kind == type_of(value) for kind, _ in self.values))

    def limits_on(self, kind: str) -> set[str]:
        return {keyword for each, keyword in self.limits if each == kind}


def resolved(reference: str, root: dict[str, Any]) -> Any:
    """What a `$ref` points to. None if that is not within this schema."""
    found: Any = root if reference.partition("/")[0] == "#" else None
    for step in reference.split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and len(step) < 10 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _list(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


class ToolParameters:
    """Those of one tool. Raises a Problem if its schema is too intricate to follow."""

    def __init__(self, tool: Tool, steps: int = 0) -> None:
        self.root = tool.parameters or {}
        self.steps = steps  # taken to follow this schema, and those of the request's earlier tools
        self.required: set[str] = set()
        self.branched = False  # the arguments as a whole have alternatives
        self._name = tool.name
        self._known: dict[int, Allowed] = {}
        declared: defaultdict[str, list[Any]] = defaultdict(list)
        others = []
        for part, optional in self._parts():
            self.branched |= optional
            self.required.update(key for key in _list(part, "required") if isinstance(key, str) and not optional)
            if isinstance(properties := part.get("properties"), dict):
                for key, schema in properties.items():
                    declared[key].append(schema)
            if isinstance(schema := part.get("additionalProperties"), dict):
                others.append(schema)
        joined = "anyOf" if self.branched else "allOf"
        self.schemas = {key: each[0] if len(each) == 1 else {joined: each} for key, each in declared.items()}
        self._allowed = {key: self._allowed_by(schema, 0) for key, schema in self.schemas.items()}
        self._others = self._allowed_by({joined: others}, 0)  # last, since its id is free again after this

    def allowed(self, key: str) -> Allowed:
        return self._allowed.get(key, self._others)

    def _parts(self) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each schema that speaks of the arguments as a whole, and whether it is one of several alternatives."""
        parts, seen = [(self.root, False)], set()
        for part, optional in parts:  # which grows meanwhile
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part, optional
                parts += [(each, optional) for each in self._included(part)]
                parts += [(each, True) for each in _list(part, "anyOf") + _list(part, "oneOf")]

    def _included(self, schema: dict[str, Any]) -> list[Any]:
        reference = schema.get("$ref")
        return _list(schema, "allOf") + ([resolved(reference, self.root)] if isinstance(reference, str) else [])

    def _allowed_by(self, schema: Any, depth: int) -> Allowed:
        if not isinstance(schema, dict):
            return Allowed(frozenset()) if schema is False else Allowed()
        if id(schema) not in self._known:
            self._known[id(schema)] = Allowed()  # for a reference back to it
            allowed = _own(schema)
            for each in self._included(schema):
                allowed = self._counted(allowed & self._allowed_by(each, self._deeper(depth)))
            for branches in filter(None, (_list(schema, "anyOf"), _list(schema, "oneOf"))):
                allowed &= self._any_of([self._allowed_by(each, self._deeper(depth)) for each in branches])
            if schema.get("nullable") is True:  # as transformers' `get_json_schema` writes an optional
                allowed |= Allowed(frozenset({"null"}))
            self._known[id(schema)] = allowed
        return self._counted(self._known[id(schema)])

    def _any_of(self, branches: list[Allowed]) -> Allowed:
        if len(branches) > 2:  # by halves, or a long list of constants would be copied for each
            branches = [self._any_of(branches[::2]), self._any_of(branches[1::2])]
        return reduce(Allowed.__or__, branches)

    def _deeper(self, depth: int) -> int:
        if depth == DEEPEST:
            raise invalid(f"The schema of {self._name!r} nests references more than {DEEPEST} deep. Flatten it.")
        return depth + 1

    def _counted(self, allowed: Allowed) -> Allowed:
        self.steps += 1 + len(allowed.values) + len(allowed.limits)
        if self.steps > MOST_STEPS:
            raise invalid(f"The parameters of `tools` have over {MOST_STEPS:,} choices in all. List fewer.")
        return allowed


def parameters_of(tools: Iterable[Tool]) -> dict[str, ToolParameters]:
    found, steps = {}, 0
    for tool in tools:
        found[tool.name] = ToolParameters(tool, steps)
        steps = found[tool.name].steps
    return found


def _own(schema: dict[str, Any]) -> Allowed:
    """What its own keywords allow, without the schemas that it includes."""
    named = schema.get("type", "string" if schema.keys() & OF_STRINGS else None)
    types = frozenset(each for each in TYPES if each in (named if isinstance(named, list) else [named])) or TYPES
    types |= {"integer"} if "number" in types else set()
    keyword = min(schema.keys() - UNDERSTOOD, default=None)
    allowed = Allowed(types, limits=frozenset((each, keyword) for each in types if keyword))
    if choices := [schema["const"]] if "const" in schema else _list(schema, "enum"):
        allowed &= Allowed(frozenset(), frozenset(map(_listed, choices)))
    return allowed
