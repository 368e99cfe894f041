"""A memory of an adapter's replies: which tokens have followed which, and how often."""

import mmap
from array import array

from loramux.app.common.messages import MEMORY_BYTES
from loramux.app.engine.spec_decode.source import Guess
from loramux.kernels.drafting.constants import CHECK, COUNTS, DOUBT, FIRST, LENGTHS, LONGEST_CONTEXT, SECOND, WORDS

GROWTH = 3  # new contexts for each token, so that text which never comes again fills few slots
MOST = 63  # a slot's counts are halved above this, so that it follows a new version's habits
SLOTS = MEMORY_BYTES // (WORDS * array("i").itemsize)


class ReplyMemory:
    """A hash table of one size, from a context to its two most frequent next tokens and their counts.

    It plays the part of SuffixDecoding's tree of earlier outputs. A context may be in either of two slots, and a new
    one wears down the rarer of those. So each call takes a fixed amount of work, and nothing is ever rebuilt or swept.
    """

    def __init__(self, zeros: memoryview | None = None, address: int = 0) -> None:
        """A GPU reads the table where it is, so it brings pinned `zeros` and their `address`.

        Other pages take memory only once they are written to.
        """
        self._table = (zeros or memoryview(mmap.mmap(-1, MEMORY_BYTES, mmap.MAP_PRIVATE))).cast("i")
        self.address = address

    def learn(self, tokens: "array[int]", start: int, end: int) -> None:
        """Count each token between two positions."""
        for position in range(start, end):
            before, token, new = tuple(tokens[max(position - LONGEST_CONTEXT, 0) : position]), tokens[position], 0
            for length in LENGTHS:
                new += not self._count(hash(before[-length:]), token)
                if new == GROWTH:
                    break

    def guess(self, before: tuple[int, ...]) -> Guess | None:
        """The likeliest token after these. Each longer match outweighs the shorter, the more so the oftener it came."""
        odds: dict[int, float] = {}
        for length in LENGTHS:
            if not self._blend(hash(before[-length:]), odds):
                break
        return Guess(token := max(odds, key=odds.__getitem__), odds[token]) if odds else None

    def _find(self, context: int) -> int | None:
        table, slot, check = self._table, context % SLOTS * WORDS, context >> 32
        if table[slot] == check and table[slot + COUNTS]:
            return slot
        slot ^= WORDS
        return slot if table[slot] == check and table[slot + COUNTS] else None

    def _blend(self, context: int, odds: dict[int, float]) -> bool:
        """Returns whether the context is known."""
        if (slot := self._find(context)) is None:
            return False
        table = self._table
        total, first, second = table[slot + COUNTS].to_bytes(3, "little")
        share = 1 / (total + DOUBT)
        for token in odds:
            odds[token] *= DOUBT * share
        for token, count in (table[slot + FIRST], first), (table[slot + SECOND], second):
            if count:
                odds[token] = odds.get(token, 0.0) + count * share
        return True

    def _count(self, context: int, token: int) -> bool:
        """Returns whether the context was known."""
        table = self._table
        if (slot := self._find(context)) is None:
            self._claim(context, token)
            return False
        total, first, second = table[slot + COUNTS].to_bytes(3, "little")
        if token == table[slot + FIRST]:
            first += 1
        elif token == table[slot + SECOND] or second <= 1:
            second = second + 1 if token == table[slot + SECOND] else 1
            table[slot + SECOND] = token
            if second >= first:  # at a tie, the later is the likelier
                table[slot + FIRST], table[slot + SECOND], first, second = token, table[slot + FIRST], second, first
        else:
            second -= 1
        table[slot + COUNTS] = counts = total + 1 | first << 8 | second << 16
        if total == MOST:
            table[slot + COUNTS] = _halved(counts)
        return True

    def _claim(self, context: int, token: int) -> None:
        table, slot = self._table, context % SLOTS * WORDS
        if table[(slot ^ WORDS) + COUNTS] & 0xFF < table[slot + COUNTS] & 0xFF:
            slot ^= WORDS
        if table[slot + COUNTS] & 0xFF > 1:
            table[slot + COUNTS] = _halved(table[slot + COUNTS])
        else:
            table[slot + CHECK], table[slot + FIRST], table[slot + SECOND] = context >> 32, token, -1
            table[slot + COUNTS] = 1 | 1 << 8


def _halved(counts: int) -> int:
    return counts >> 1 & 0x7F7F7F
