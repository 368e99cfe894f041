"""The n-gram source: what a sequence will say next, going by where a text has its last few tokens."""

from array import array

from loramux.app.engine.spec_decode.source import Guess
from loramux.kernels.drafting.constants import FIRST_ODDS, LEARNING, LONGEST_NGRAM, NEARBY, SUREST

WIDTH = array("i").itemsize


class NgramSource:
    """Copies from the sequence's own prompt and reply, or from its request's prediction.

    It learns from every token, whether or not its guess was run, so a sequence earns its rows at no cost.
    There is no index: a search of the tokens' bytes takes about a microsecond for a thousand, and none is needed
    while the guesses are right.
    """

    def __init__(self, tokens: "array[int]", prediction: "array[int] | None" = None) -> None:
        """A reply that has only its first token is taken to begin as its `prediction` does."""
        self._tokens, self._own = tokens, prediction is None
        self._copy = tokens if prediction is None else prediction
        self._text = bytearray(tokens[:-1] if prediction is None else prediction)  # what is searched
        self._read = len(tokens) - 1  # tokens that have been taken in
        self._odds = list(FIRST_ODDS)
        # How many of the last tokens, up to LONGEST_NGRAM, also come just before a place in the text, and that place.
        self._match = self._drafted_match = (0 if self._own else LONGEST_NGRAM, 0)
        self._copied = 0  # where the last long match ended. An edit usually goes on from there

    def guess(self, drafted: list[int]) -> Guess | None:
        if not drafted:
            self._catch_up()
            self._drafted_match = self._match
        elif self._next(self._drafted_match, drafted) == drafted[-1]:
            self._drafted_match = _longer(self._drafted_match)
        else:
            ending = self._tokens[-LONGEST_NGRAM:] + array("i", drafted)
            start = max(len(self._tokens) - NEARBY if self._own else self._copied - NEARBY // 2, 0)
            self._drafted_match = self._search(ending, start, start + NEARBY)
        token = self._next(self._drafted_match, drafted)
        return None if token is None else Guess(token, self._odds[self._drafted_match[0]])

    def _next(self, match: tuple[int, int], drafted: list[int]) -> int | None:
        matched, place = match
        if not matched:
            return None
        if place < len(self._copy):
            return self._copy[place]
        return drafted[place - len(self._copy)] if self._own else None  # a match near the end is a loop

    def _catch_up(self) -> None:
        tokens, odds = self._tokens, self._odds
        for position in range(self._read, len(tokens)):
            if self._own:
                self._text += tokens[position : position + 1]
            matched, guessed = self._match[0], self._next(self._match, [])
            right = guessed == tokens[position]
            if guessed is not None:
                odds[matched] += LEARNING * (SUREST * right - odds[matched])
            if right:
                self._match = _longer(self._match)
                if matched == LONGEST_NGRAM:
                    self._copied = self._match[1]
            else:
                ending = tokens[max(position + 1 - LONGEST_NGRAM, 0) : position + 1]
                self._match = self._search(ending, 0, len(self._text) // WIDTH - 1)
        self._read = len(tokens)

    def _search(self, ending: "array[int]", start: int, end: int) -> tuple[int, int]:
        """The longest n-gram of `ending` between two places of the text: from `_copied` on, or else before it."""
        text, match = self._text, (0, 0)
        start, near, end = start * WIDTH, self._copied * WIDTH, end * WIDTH
        for matched in range(1, min(len(ending), LONGEST_NGRAM) + 1):
            ngram, size = ending[-matched:], matched * WIDTH
            found = text.find(ngram, max(near - size, start), end)
            if found < 0:
                found = text.rfind(ngram, start, min(near, end))
            if found < 0 or found % WIDTH:  # bytes that straddle tokens are rare enough to give up on
                break
            match = matched, (found + size) // WIDTH
        return match


def _longer(match: tuple[int, int]) -> tuple[int, int]:
    return min(match[0] + 1, LONGEST_NGRAM), match[1] + 1
