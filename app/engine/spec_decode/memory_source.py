"""The memory source: what a sequence will say next, going by its adapter's other replies."""

from array import array
from collections.abc import Mapping

from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Guess
from loramux.kernels.drafting.constants import BENEFIT, FADING, LONGEST_CONTEXT, SUREST


class MemorySource:
    """Asks a memory, and scales the odds by how well that has done for this sequence, whether or not it was run."""

    def __init__(self, tokens: "array[int]", memories: Mapping[int, ReplyMemory], number: int) -> None:
        """It holds only the memory's number, so one that is forgotten is freed at once."""
        self._tokens, self._memories, self._number = tokens, memories, number
        self._right = self._expected = 0.0
        self._start = 0  # the position of the last draft
        self._drafted: list[int] = []
        self._guesses: list[Guess | None] = []  # one before each of its tokens

    def guess(self, drafted: list[int]) -> Guess | None:
        if not drafted:
            self._score()
        memory = self._memories.get(self._number)
        guess = memory.guess((*self._tokens[-LONGEST_CONTEXT:], *drafted)) if memory else None
        self._drafted = drafted[:]
        self._guesses.append(guess)
        trust = (self._right + BENEFIT) / (self._expected + BENEFIT)
        return guess and Guess(guess.token, min(guess.odds * trust, SUREST))

    def _score(self) -> None:
        """The last draft's guesses, for as long as the sequence went that draft's way."""
        came = self._tokens[self._start : self._start + len(self._guesses)]
        for guess, token, drafted in zip(self._guesses, came, [*self._drafted, None], strict=False):
            if guess:
                self._right = FADING * self._right + (guess.token == token)
                self._expected = FADING * self._expected + guess.odds
            if token != drafted:
                break
        self._start, self._guesses = len(self._tokens), []
