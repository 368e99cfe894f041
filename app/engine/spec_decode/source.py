"""The interface of every source of draft tokens."""

from typing import NamedTuple, Protocol


class Guess(NamedTuple):
    token: int
    odds: float  # that it is right, above 0 and below 1


class Source(Protocol):
    """Guesses one sequence's next tokens. It holds that sequence's own array of tokens, which grows."""

    def guess(self, drafted: list[int]) -> Guess | None:
        """What follows the sequence's tokens and `drafted`, whichever source those came from.

        For each draft it is called with no tokens, and then with one more each time.
        """
