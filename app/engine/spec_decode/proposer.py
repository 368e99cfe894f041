"""The proposer: one sequence's draft, made a token at a time from all its sources."""

from collections.abc import Iterator, Mapping

from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.grammar_source import GrammarSource
from loramux.app.engine.spec_decode.memory_source import MemorySource
from loramux.app.engine.spec_decode.ngram_source import NgramSource
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Source

RECOVERY = 1 / 8  # of a token: what a draft that was shortened gets back with each step


class Proposer:
    """The sources vote on each token, so a draft may go from a remembered phrase to a name in the prompt and back."""

    def __init__(
        self, sequence: Sequence, most: int, memories: Mapping[int, ReplyMemory], forced: Mapping[int, list[int]]
    ) -> None:
        self._most = most  # draft tokens in a step
        self._length = float(most)  # fewer, for some time after `shorten`
        self.predicted = 0  # bit n is set if the request's prediction has token n of the last draft
        tokens, prompt = sequence.tokens, sequence.prompt
        self._sources: list[Source] = [NgramSource(tokens)]
        self._prediction = NgramSource(tokens, prompt.prediction) if prompt.prediction else None
        if self._prediction:
            self._sources.append(self._prediction)
        if prompt.memory is not None:
            self._sources.append(MemorySource(tokens, memories, prompt.memory))
        if prompt.grammar:
            self._sources.append(GrammarSource(forced, sequence.id))

    def shorten(self) -> None:
        self._length //= 2

    def propose(self, least: float) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the odds that it and all before it are right, while those are above `least`."""
        drafted: list[int] = []
        odds, self.predicted = 1.0, 0
        self._length = min(self._length + RECOVERY, self._most)
        for _ in range(int(self._length)):
            votes: dict[int, float] = {}  # each against 1, which stands for all the tokens that no source has guessed
            predicted = None
            for source in self._sources:
                if guess := source.guess(drafted):
                    votes[guess.token] = votes.get(guess.token, 0.0) + guess.odds / (1 - guess.odds)
                    if source is self._prediction:
                        predicted = guess.token
            if not votes:
                return
            token = max(votes, key=votes.__getitem__)
            odds *= votes[token] / (1 + sum(votes.values()))
            if odds <= least:
                return
            self.predicted |= (token == predicted) << len(drafted)
            yield token, odds
            drafted.append(token)
