"""Holds calls that are written as XML to their tools' schemas. Strings stand bare, and other values are JSON."""

import json
from typing import Any

from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import CallFormat, Tags, Tool
from loramux.app.api.tool_parsers.grammar import TurnGrammar, quoted
from loramux.app.api.tool_parsers.parameters import ToolParameters
from loramux.app.common.errors import not_supported

LOCAL, MOVED = '"$ref": "#', '"$ref": "#/$defs/tool'


class XMLGrammar(TurnGrammar):
    def _call(self, tool: Tool, calls: Calls, format: CallFormat) -> str:
        tags, parameters = format.tags, calls.parameters[tool.name]
        assert tags
        if tool.strict and parameters.branched:
            raise _unenforced(tool, "anyOf", "the arguments")
        line = r'"\n"' if tags.padding else r'"\n"?'  # GLM-4.5 writes it, and later ones do not
        parts = [line * bool(tags.name[0]), quoted(tool.name.join(tags.name)), line]
        for key in parameters.schemas:
            if tags.value[0]:
                head = f"{self._mark(tags.key[0])} {quoted(key)} {self._mark(tags.key[1])} {line}"
                head += f" {self._mark(tags.value[0])}"
            else:
                head = quoted(key.join(tags.key) + tags.padding)
            member = self._rule(f"{head} ({self._value(tool, parameters, key, tags)}) {line}")
            parts.append(member + "?" * (key not in parameters.required))
        return " ".join([*parts, f"{quoted(tags.end)} {line}" * bool(tags.end)])

    def _value(self, tool: Tool, parameters: ToolParameters, key: str, tags: Tags) -> str:
        """With the tag that closes it."""
        allowed = parameters.allowed(key)
        if "string" in allowed.types:
            if tool.strict and (keywords := allowed.limits_on("string")):
                raise _unenforced(tool, min(keywords), repr(key[:100]))
            return self._up_to(tags.value[1])
        texts = [json.loads(value) if kind == "string" else value for kind, value in sorted(allowed.values)]
        texts += ["True", "False"] * ("boolean" in allowed.types)  # some of these models have learnt Python's spelling
        choices = [quoted(text + tags.padding) for text in texts]
        if allowed.types or not choices:
            schema = _alone(parameters.schemas[key], parameters.root)
            typed = schema | ({"type": sorted(allowed.types)} if allowed.types else {})
            choices.append(f"{self._json(typed, bool(tool.strict))} {quoted(tags.padding)}")
        return f"({' | '.join(choices)}) {self._mark(tags.value[1])}"


def _alone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own, which has all of `root` if it refers to any."""
    alone: dict[str, Any] = {"allOf": [schema]}
    if LOCAL in json.dumps(schema):
        alone = json.loads(json.dumps(alone | {"$defs": {"tool": root}}).replace(LOCAL, MOVED))
    return alone


def _unenforced(tool: Tool, keyword: str, where: str) -> Exception:
    return not_supported(
        f"This model writes strings bare in its tool calls, so `{keyword[:40]}` cannot be enforced on {where} of "
        f"{tool.name!r}. Remove it, or `strict`."
    )
