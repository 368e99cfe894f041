"""The grammar source: tokens that a sequence's grammar leaves no choice about."""

from loramux.app.engine.spec_decode.source import Guess
from loramux.kernels.drafting.constants import FORCED_ODDS


class GrammarSource:
    """Passes on what the grammar process has found, with the masks that the sequence was last sampled with."""

    def __init__(self, forced: list[int]) -> None:
        """`forced` has the tokens that must come next."""
        self._forced = forced

    def guess(self, drafted: list[int]) -> Guess | None:
        forced, count = self._forced, len(drafted)
        return Guess(forced[count], FORCED_ODDS) if count < len(forced) and forced[:count] == drafted else None
