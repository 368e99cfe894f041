"""The proposer: one sequence's draft, made a token at a time from all its sources."""

from array import array
from collections.abc import Mapping

from loramux.app.engine.prompt import SharedPrompt
from loramux.app.engine.spec_decode.given_source import GivenSource
from loramux.app.engine.spec_decode.memory_source import MemorySource
from loramux.app.engine.spec_decode.ngram_source import NgramSource
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Draft, Guess, Source


class Proposer:
    """The sources vote on each token, so a draft may go from a remembered phrase to a name in the prompt and back.

    This is what a CPU runs, and the reference of `kernels/drafting/propose.py`.
    """

    def __init__(self, tokens: "array[int]", prompt: SharedPrompt, memories: Mapping[int, ReplyMemory]) -> None:
        """`tokens` grows with the sequence."""
        self.tokens = tokens
        self._sources: list[Source] = [NgramSource(tokens)]
        self._prediction = NgramSource(tokens, prompt.prediction) if prompt.prediction else None
        if self._prediction:
            self._sources.append(self._prediction)
        if prompt.memory is not None:
            self._sources.append(MemorySource(tokens, memories, prompt.memory))

    def propose(self, depth: int, least: float, given: list[Guess]) -> Draft:
        """Up to `depth` tokens, while their odds are above `least`. `given` is a grammar's or a head's run."""
        sources = [*self._sources, GivenSource(given)] if given else self._sources
        drafted: list[int] = []
        odds, bits = [1.0], 0
        while len(drafted) < depth:
            votes: dict[int, float] = {}  # each against 1, which stands for all the tokens that no source has guessed
            predicted = None
            for source in sources:
                if guess := source.guess(drafted):
                    votes[guess.token] = votes.get(guess.token, 0.0) + guess.odds / (1 - guess.odds)
                    if source is self._prediction:
                        predicted = guess.token
            if not votes:
                break
            token = max(votes, key=votes.__getitem__)
            if (so_far := odds[-1] * votes[token] / (1 + sum(votes.values()))) <= least:
                break
            bits |= (token == predicted) << len(drafted)
            drafted.append(token)
            odds.append(so_far)
        return Draft(drafted, odds[1:], bits)
