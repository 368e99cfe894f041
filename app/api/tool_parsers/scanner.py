"""Reads text that arrives in pieces as if it were whole.

Each method is a generator that waits, by yielding, until there is enough text to answer. A parser written with them
cannot tell where the pieces were cut, and reads each character once.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
IN_STRING = re.compile(r'[^"\\]*')
BETWEEN_MARKS = re.compile(r'[^"{}\[\]<]*')
SCALAR = re.compile(r"[\w.+-]*")


class Scanner:
    def __init__(self) -> None:
        self.tape: list[str] | None = None  # while set, it gets all that is taken
        self._text = ""
        self._at = 0
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def peek(self) -> Waits[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def starts(self, literal: str) -> Waits[bool]:
        """Whether `literal` is next."""
        while not self._text.startswith(literal, self._at):
            if self._ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return True

    def skip(self, literal: str) -> Waits[bool]:
        """Take `literal` if it is next."""
        if found := (yield from self.starts(literal)):
            self._take(len(literal))
        return found

    def mark(self, literal: str) -> Waits[bool]:
        """Take white space, and then `literal` if it is next."""
        yield from self.span(SPACE)
        return (yield from self.skip(literal))

    def close(self, literal: str) -> Waits[bool]:
        """As `mark`, but a start of `literal` that ends the text is taken too."""
        found = yield from self.mark(literal)
        if not found and self._ended and literal.startswith(self._text[self._at : self._at + len(literal)]):
            self._take(len(literal))
        return found

    def span(self, characters: re.Pattern[str], sink: Sink | None = None) -> Waits[str]:
        """Take the longest run of a pattern such as `[a-z]*`. It goes to `sink` as it comes."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            assert match
            parts.append(self._take(len(match[0])))
            if sink:
                sink(parts[-1])
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def until(self, literal: str, sink: Sink) -> Waits[bool]:
        """Pass on all that comes before `literal`, which is left to be taken. False if it never comes."""
        while (found := self._text.find(literal, self._at)) < 0:
            sizes = range(0 if self._ended else len(literal) - 1, 0, -1)
            held = next((size for size in sizes if self._text.endswith(literal[:size], self._at)), 0)
            sink(self._take(len(self._text) - self._at - held))
            if self._ended:
                return False
            yield
        sink(self._take(found - self._at))
        return True

    def rest(self, sink: Sink) -> Waits[None]:
        while (yield from self.peek()):
            sink(self._take(len(self._text) - self._at))

    def json_value(self, sink: Sink) -> Waits[bool]:
        """Pass on one JSON value, by its quotes and brackets alone. False if it is cut short."""
        first = yield from self.peek()
        if first not in ('"', "{", "["):
            return bool((yield from self.span(SCALAR, sink)))
        depth = 0
        while (char := (yield from self.peek())) not in ("", "<"):  # a closing tag, after too few brackets
            sink(self._take(1))
            if char == '"' and not (yield from self._string_end(sink)):
                return False
            depth += (char in "{[") - (char in "}]")
            if not depth:
                return True
            yield from self.span(BETWEEN_MARKS, sink)
        return False

    def _string_end(self, sink: Sink) -> Waits[bool]:
        while True:
            yield from self.span(IN_STRING, sink)
            char = self._take(1)
            sink(char)
            if char != "\\":
                return char == '"'
            yield from self.peek()
            sink(self._take(1))

    def _take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if self.tape is not None:
            self.tape.append(taken)
        return taken
