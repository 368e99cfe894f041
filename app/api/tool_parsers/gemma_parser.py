"""Reads Gemma 4's calls. Their arguments are like JSON, but keys are bare, and strings lie unescaped between marks.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2],metric:true}<tool_call|>
"""

import re
from collections.abc import Callable

from loramux.app.api.tool_parsers.formats import QUOTE, CallFormat
from loramux.app.api.tool_parsers.parser import NAME, TurnParser, bare_value, json_of
from loramux.app.api.tool_parsers.scanner import SPACE, Scanner, Sink, Waits

KEY = re.compile(r"[^:<}]*")
WORD = re.compile(r"[^,\]}<]*")
CLOSERS = {"{": "}", "[": "]"}


class GemmaParser(TurnParser):
    def _call_body(self, format: CallFormat) -> Waits[None]:
        scan = self._scan
        if (
            (yield from scan.mark("call:"))
            and (name := (yield from scan.span(NAME)))
            and (yield from scan.peek()) == "{"
        ):
            self._begin(name)
            self.cut_short = not (yield from _read_arguments(scan, self._argue))
            yield from scan.close(QUOTE)


def _read_arguments(scan: Scanner, sink: Sink) -> Waits[bool]:
    """Pass on the object that is next, as JSON. False if it is cut short."""
    closers: list[str] = []
    while True:
        yield from scan.span(SPACE)
        if opened := (first := (yield from scan.peek())) in CLOSERS:
            yield from scan.skip(first)
            sink(first)
            closers.append(CLOSERS[first])
        elif not (yield from _read_leaf(scan, sink, WORD, lambda word: bare_value(word) or json_of(word))):
            return False
        while closers and (yield from scan.mark(closers[-1])):
            sink(closers.pop())
            opened = False
        if not closers:
            return True
        if not opened:
            if not (yield from scan.skip(",")):
                return False
            sink(", ")
        if closers[-1] == "}":
            yield from scan.span(SPACE)
            if not ((yield from _read_leaf(scan, sink, KEY, json_of)) and (yield from scan.mark(":"))):
                return False
            sink(": ")


def _read_leaf(scan: Scanner, sink: Sink, bare: re.Pattern[str], convert: Callable[[str], str]) -> Waits[bool]:
    if (yield from scan.peek()) == '"':  # the model lapses into JSON at times
        return (yield from scan.json_value(sink))
    if not (yield from scan.skip(QUOTE)):
        word = (yield from scan.span(bare)).rstrip()
        sink(convert(word) if word else "")
        return bool(word)
    sink('"')
    if closed := (yield from scan.until(QUOTE, lambda text: sink(json_of(text)[1:-1]))):
        yield from scan.skip(QUOTE)
        sink('"')
    return closed
