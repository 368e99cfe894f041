"""The n-gram proposer: what a sequence will say next, going by where it has said its last few tokens before."""

from array import array
from collections.abc import Iterator

# The odds that a draft token is right, by the length of the n-gram that it follows, until a sequence shows its own.
FIRST_ODDS = (0.0, 0.25, 0.5, 0.7, 0.85)
LONGEST = len(FIRST_ODDS) - 1
LEARNING = 1 / 8  # how far each outcome moves the odds
WIDTH = array("i").itemsize


class NgramProposer:
    """Proposes draft tokens for one sequence, each with its odds.

    It learns from every token, whether or not its draft was run, so a sequence earns its rows at no cost.
    There is no index: a search of the tokens' bytes takes about a microsecond for a thousand, and none is needed
    while the draft tokens are right.
    """

    def __init__(self, tokens: "array[int]", most: int) -> None:
        """`tokens` is the sequence's own, which grows."""
        self.most = most  # draft tokens in a step
        self._tokens = tokens
        self._text = bytearray(tokens[:-1])  # those that have been read
        self._odds = list(FIRST_ODDS)
        self._matched = 0  # how many of the last tokens also come just before `_source`, up to LONGEST
        self._source = 0
        self._copied = 0  # where the last long match ended. An edit usually goes on from there

    def _read(self) -> None:
        """Take in the tokens that are new."""
        tokens, odds = self._tokens, self._odds
        for position in range(len(self._text) // WIDTH, len(tokens)):
            self._text += tokens[position : position + 1]
            right, matched = False, self._matched
            if matched:
                right = tokens[self._source] == tokens[position]
                odds[matched] += LEARNING * (right - odds[matched])
            if not right:
                self._search()
                continue
            self._source += 1
            if matched < LONGEST:
                self._matched += 1
            else:
                self._copied = self._source

    def propose(self, least: float) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the odds that it and all before it are right, while those are above `least`."""
        self._read()
        if not self._matched:
            return
        odds, period = 1.0, len(self._tokens) - self._source  # a source near the end is a loop
        for ahead in range(self.most):
            odds *= self._odds[min(self._matched + ahead, LONGEST)]
            if odds <= least:
                return
            yield self._tokens[self._source + ahead % period], odds

    def _search(self) -> None:
        """Find the longest n-gram that ends the text and has come before: from `_copied` on, or else before it."""
        text, near = self._text, self._copied * WIDTH
        self._matched = 0
        for size in range(WIDTH, LONGEST * WIDTH + 1, WIDTH):
            ending = text[-size:]
            found = text.find(ending, max(near - size, 0), -WIDTH)
            if found < 0:
                found = text.rfind(ending, 0, near)
            if found < 0 or found % WIDTH:  # bytes that straddle tokens are rare enough to give up on
                return
            self._matched, self._source = size // WIDTH, (found + size) // WIDTH
