"""Splits a turn into reasoning, content and tool calls, streamed or whole alike.

A call is reported once its name is known, and its arguments follow as they come. Text that only began like a call
is content.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import (
    ARGS,
    CALL_BEGIN,
    CALL_END,
    CALL_ID,
    PYTHON_TAG,
    SEPARATOR,
    CallFormat,
    Thinking,
)
from loramux.app.api.tool_parsers.scanner import SPACE, Scanner, Sink, Waits

NAME = re.compile(r"[\w.:/-]*")
NEWLINES = re.compile(r"\n*")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen's templates write these, through Jinja's `string`
WRAPPERS = ("```json", "```"), ("[", "]")  # of calls that lack their marks
BAD_JSON = (msgspec.DecodeError, RecursionError)


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part
    arguments: list[str] = field(default_factory=list)


@dataclass
class Parts:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[CallPart] = field(default_factory=list)


class Trimmed:
    """Passes text on, but white space only once more text follows it."""

    def __init__(self, sink: Sink) -> None:
        self.held: list[str] = []
        self.started = False
        self.strips_start = False
        self._sink = sink

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            whole = "".join(self.held) + kept
            self._sink(whole.lstrip() if self.strips_start and not self.started else whole)
            self.held, self.started = [], True
        self.held.append(text[len(kept) :])


class TurnParser:
    """The streaming parser of reasoning, and of tool calls whose arguments are JSON."""

    def __init__(self, thinking: Thinking | None, format: CallFormat | None, allowed: Calls) -> None:
        self.calls = 0
        self.cut_short = False  # the last call's arguments did not end
        self._allowed = allowed
        self._parts = Parts()
        self._scan = Scanner()
        self._reading = self._turn(thinking, format)

    def push(self, text: str, last: bool) -> Parts:
        """What this text makes certain."""
        self._parts = Parts()
        self._scan.feed(text, last)
        next(self._reading, None)
        return self._parts

    def _turn(self, thinking: Thinking | None, format: CallFormat | None) -> Waits[None]:
        space = (yield from self._reasoning(thinking)) if thinking else ""
        if not format:
            self._say(space)
            yield from self._scan.rest(self._say)
            return
        content = Trimmed(self._say)
        content(space)
        if format.unmarked or format.body == "line":
            yield from self._attempt(self._bare_calls(format) if format.unmarked else self._line(), content)
        while format.opener and (yield from self._scan.until(format.opener, content)):
            yield from self._attempt(self._marked_calls(format), content)
        yield from self._scan.rest(content)
        if not self.calls:
            self._say("".join(content.held))

    def _reasoning(self, thinking: Thinking) -> Waits[str]:
        """Returns the white space that it took, if the turn turns out to have no reasoning."""
        scan = self._scan
        space = yield from scan.span(SPACE)
        if (yield from scan.skip(thinking.opener)):
            yield from scan.skip(thinking.label)
        elif not thinking.opened:
            return space
        reasoning = Trimmed(lambda text: self._parts.reasoning.append(text))
        reasoning.strips_start = True
        yield from scan.until(thinking.closer, reasoning)
        yield from scan.skip(thinking.closer)
        yield from scan.span(NEWLINES)
        return ""

    def _attempt(self, reading: Waits[None], content: Trimmed) -> Waits[None]:
        self._scan.tape = []
        yield from reading
        tape, self._scan.tape = self._scan.tape, None
        content.strips_start = bool(self.calls)
        content("".join(tape or []))  # `_begin` discards it

    def _bare_calls(self, format: CallFormat) -> Waits[None]:
        """With no mark to go by, only an object that names one of the tools is a call."""
        scan, closers = self._scan, []
        yield from scan.mark(PYTHON_TAG)
        for opener, closer in WRAPPERS if format.opener else ():
            if (yield from scan.mark(opener)):
                closers.append(closer)
        while (yield from self._object(marked=False)):
            scan.tape = []
            if not ((yield from scan.mark(";")) or (yield from scan.skip(","))):
                scan.tape = None
                while closers and (yield from scan.close(closers.pop())):
                    pass
                scan.tape = []

    def _marked_calls(self, format: CallFormat) -> Waits[None]:
        scan = self._scan
        yield from scan.skip(format.opener)
        if format.body == "array":
            listed = yield from scan.mark("[")
            while (yield from self._object()) and listed and (yield from scan.mark(",")):
                scan.tape = []
            if scan.tape is None:
                yield from scan.mark("]")
        else:
            yield from self._call_body(format)
        if scan.tape is None and format.closer:
            yield from scan.close(format.closer)

    def _call_body(self, format: CallFormat) -> Waits[None]:
        if format.body == "object":
            yield from self._object()
        else:
            yield from {"args": self._args, "line": self._line, "deepseek": self._deepseek}[format.body]()

    def _object(self, marked: bool = True) -> Waits[bool]:
        """{"name": …, "arguments": …}, in any order. True if it was a call, and ended."""
        scan, before = self._scan, self.calls
        members: dict[str, str] = {}
        if not (yield from scan.mark("{")):
            return False
        while True:
            key = text_of((yield from self._value()))
            if key is None or not (yield from scan.mark(":")):
                return False
            key = "arguments" if key == "parameters" else key
            if not marked and self.calls == before and key not in ("name", "arguments", "type"):
                return False
            yield from scan.span(SPACE)
            name = self._name(members, marked)
            if key == "arguments" and name and self.calls == before and (yield from scan.peek()) == "{":
                if not (yield from self._streamed(name)):
                    return False
            elif value := (yield from self._value()):
                members[key] = value
            else:
                return False
            if not (yield from scan.mark(",")):
                break
        if not (yield from scan.skip("}")):
            return False
        if self.calls == before:
            if not (name := self._name(members, marked)):
                return False
            arguments = members.get("arguments", "null")
            self._begin(name)
            self._argue("{}" if arguments == "null" else text_of(arguments) or arguments)
        return True

    def _name(self, members: dict[str, str], marked: bool) -> str | None:
        name = text_of(members.get("name", ""))
        return name if marked or name in self._allowed.tools else None

    def _args(self) -> Waits[None]:
        scan = self._scan
        yield from scan.span(SPACE)
        name = yield from scan.span(NAME)
        if (yield from scan.skip(CALL_ID)):
            yield from scan.span(NAME)
        yield from scan.mark(ARGS)
        yield from scan.span(SPACE)
        if name and (yield from scan.peek()) == "{":
            yield from self._streamed(name)

    def _line(self) -> Waits[None]:
        """With no mark to go by, only the name of one of the tools begins a call."""
        yield from self._scan.span(SPACE)
        name = yield from self._scan.span(NAME)
        gap = (yield from self._scan.span(SPACE)) if name in self._allowed.tools else ""
        if "\n" in gap and (yield from self._scan.peek()) == "{":
            yield from self._streamed(name)

    def _deepseek(self) -> Waits[None]:
        """In either of its forms, whichever the template has."""
        scan = self._scan
        while (yield from scan.mark(CALL_BEGIN)):
            name = yield from scan.span(NAME)
            if not (yield from scan.skip(SEPARATOR)):
                return
            name = (yield from scan.span(NAME)) or name  # the first word was the tool's type
            yield from scan.mark("```json")
            yield from scan.span(SPACE)
            if not (name and (yield from scan.peek()) == "{" and (yield from self._streamed(name))):
                return
            yield from scan.close("```")
            yield from scan.close(CALL_END)

    def _value(self) -> Waits[str]:
        """The next JSON value as it is written, or "" if there is no whole one."""
        parts: list[str] = []
        yield from self._scan.span(SPACE)
        return "".join(parts) if (yield from self._scan.json_value(parts.append)) else ""

    def _streamed(self, name: str) -> Waits[bool]:
        self._begin(name)
        self.cut_short = not (yield from self._scan.json_value(self._argue))
        return not self.cut_short

    def _begin(self, name: str) -> None:
        self._scan.tape = None
        self.calls += 1
        if self._allowed.parallel or self.calls == 1:
            self._parts.calls.append(CallPart(self.calls - 1, name))

    def _argue(self, text: str) -> None:
        if text and (self._allowed.parallel or self.calls == 1):
            if not self._parts.calls:
                self._parts.calls.append(CallPart(self.calls - 1, None))
            self._parts.calls[-1].arguments.append(text)

    def _say(self, text: str) -> None:
        self._parts.content.append(text)


def text_of(json: str) -> str | None:
    try:
        return msgspec.json.decode(json, type=str)
    except BAD_JSON:
        return None


def json_of(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def bare_value(text: str) -> str | None:
    """As JSON, what a text stands for if it is not a string. None if it can only be one."""
    if (word := text.strip()) in PYTHON_WORDS:
        return json_of(PYTHON_WORDS[word])
    try:
        msgspec.json.decode(word)
    except BAD_JSON:
        return None
    return word
