"""Drafts from a run of tokens that is made beforehand: what a grammar forces, or a draft head guesses."""

from loramux.app.engine.spec_decode.source import Guess


class GivenSource:
    """It has no guess once the draft has left its run."""

    def __init__(self, run: list[Guess]) -> None:
        self._run, self._tokens = run, [guess.token for guess in run]

    def guess(self, drafted: list[int]) -> Guess | None:
        count = len(drafted)
        return self._run[count] if count < len(self._run) and drafted == self._tokens[:count] else None
