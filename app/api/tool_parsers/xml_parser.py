"""Reads calls that are written as XML. Strings stand bare, so the tool's schema has to say whether 42 is one.

<tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>
<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

import re

import msgspec

from loramux.app.api.tool_parsers.formats import CallFormat, Tags
from loramux.app.api.tool_parsers.parameters import Allowed, type_of
from loramux.app.api.tool_parsers.parser import NAME, TurnParser, bare_value, json_of
from loramux.app.api.tool_parsers.scanner import SPACE, Waits

KEY = re.compile(r"[^<>\n]*")


class XMLParser(TurnParser):
    def _call_body(self, format: CallFormat) -> Waits[None]:
        scan, tags = self._scan, format.tags
        assert tags
        end = tags.end or format.closer
        if not (yield from scan.mark(tags.name[0])):
            return
        if not (name := (yield from scan.span(NAME))) or not (yield from scan.skip(tags.name[1])):
            return
        yield from scan.span(SPACE)
        if not (tags.name[0] or (yield from scan.starts(tags.key[0])) or (yield from scan.starts(end))):
            return  # only a word
        self._begin(name)
        self._argue("{")
        self.cut_short = True
        if (yield from self._members(name, tags)) and (yield from scan.close(end)):
            self._argue("}")
            self.cut_short = False

    def _members(self, name: str, tags: Tags) -> Waits[bool]:
        """False if one is cut short. What there is of its value is then passed on as a string with no end."""
        scan, comma = self._scan, ""
        while (yield from scan.close(tags.key[0])):
            key = yield from scan.span(KEY)
            yield from scan.skip(tags.key[1])
            if tags.value[0]:
                yield from scan.close(tags.value[0])
            parts: list[str] = []
            whole = yield from scan.until(tags.value[1], parts.append)
            text = "".join(parts).removeprefix(tags.padding)
            self._argue(f"{comma}{json_of(key)}: ")
            if not whole:
                self._argue(json_of(text)[:-1])
                return False
            yield from scan.skip(tags.value[1])
            self._argue(self._typed(text.removesuffix(tags.padding), name, key))
            comma = ", "
        return True

    def _typed(self, text: str, name: str, key: str) -> str:
        """As JSON. Where the schema allows both a string and another value, it is the other."""
        if (other := bare_value(text)) is None:
            return json_of(text)
        tool, value = self._allowed.tools.get(name), msgspec.json.decode(other)
        allowed = self._allowed.parameters[name].allowed(key) if tool else Allowed()
        as_text, as_other = allowed.fit(text), allowed.fit(value)
        # Where a string will do, the grammar has let any text through, so only the string is sure to fit.
        unchecked = tool and tool.strict and "string" in allowed.types and allowed.limits_on(type_of(value))
        if as_text > as_other or (as_text == as_other and (isinstance(value, str) or unchecked)):
            return json_of(text)
        return other
