"""The grammar source: tokens that a sequence's grammar leaves no choice about."""

from collections.abc import Mapping

from loramux.app.engine.spec_decode.source import Guess

FORCED_ODDS = 0.9999  # so that it outvotes every other source


class GrammarSource:
    """Passes on what the grammar process has found, with the masks that the sequence was last sampled with."""

    def __init__(self, forced: Mapping[int, list[int]], id: int) -> None:
        """`forced` has the tokens that must come next, by the ids of sequences. It changes with each step."""
        self._forced, self._id = forced, id

    def guess(self, drafted: list[int]) -> Guess | None:
        forced, count = self._forced.get(self._id, []), len(drafted)
        return Guess(forced[count], FORCED_ODDS) if count < len(forced) and forced[:count] == drafted else None
