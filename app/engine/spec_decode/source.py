"""The interface of every source of draft tokens."""

from typing import NamedTuple, Protocol


class Guess(NamedTuple):
    token: int
    odds: float  # that it is right, above 0 and below 1


class Draft(NamedTuple):
    """What is guessed to follow a sequence's text."""

    tokens: list[int]
    odds: list[float]  # for each token: that it and all before it are right
    predicted: int = 0  # bit n is set if the request's prediction has token n


class Source(Protocol):
    """Guesses one sequence's next tokens. It holds an array of that sequence's tokens, which grows."""

    def guess(self, drafted: list[int]) -> Guess | None:
        """What follows the sequence's tokens and `drafted`, whichever source those came from.

        For each draft it is called with no tokens, and then with one more each time.
        """
