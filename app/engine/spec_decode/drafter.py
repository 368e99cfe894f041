"""The drafter of speculative decoding: which draft tokens are worth their rows."""

from collections import Counter
from collections.abc import Collection, Iterable

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.ngram_proposer import NgramProposer

# A step is taken to cost its rows, and so many more for reading the weights. Lower values draft less.
STEP_ROWS = {"cuda": 64, "cpu": 8}
STALL = 0.25  # how much longer a step takes when the next cannot be scheduled while it runs
RELUCTANCE = 1.5  # times that, to give up the overlap: the first step with drafts has a stall on either side


class Drafter:
    """All that the engine knows of speculation: after each step it calls `propose`, and gives the scheduler `drafts`.

    Draft tokens take the rows that `max_running` leaves free. The runner's buffers and graphs therefore hold them.
    """

    def __init__(self, settings: EngineSettings, overlap: bool) -> None:
        self.wants_drafts = False  # whether the next step should have drafts
        self.drafts: dict[int, list[int]] = {}  # for that step, by id
        self._most = settings.speculate
        self._rows = settings.max_decoding
        self._step_rows = STEP_ROWS[settings.device]
        self._stall = STALL if overlap else 0.0
        self._proposers: dict[int, NgramProposer] = {}

    def propose(self, running: Collection[Sequence], in_flight: bool) -> None:
        """Take the likeliest drafts while each raises the tokens for a step's cost, if all outweigh the stall.

        With a step in flight the texts lack their last tokens, so this only tells whether to wait for those.
        """
        if not self._most:
            return
        decoding = sum(each.decoding for each in running)
        tokens, cost = float(decoding), self._step_rows + decoding
        wanted = tokens / cost * (1 + self._stall * (RELUCTANCE if in_flight else 1))
        room = min(self._rows - len(running), decoding * self._most)
        self.wants_drafts, self.drafts = False, {}
        if (tokens + room) / (cost + room) <= wanted:  # not even if all were right
            self._proposers.clear()
            return
        known, most = self._proposers, self._most
        self._proposers = {each.id: known.get(each.id) or NgramProposer(each.tokens, most) for each in running}
        drafts, ranked = self._offers(running, least=tokens / cost)
        counts: Counter[int] = Counter()
        for odds, id in sorted(ranked, reverse=True)[:room]:
            if odds <= tokens / cost:
                break
            tokens, cost = tokens + odds, cost + 1
            counts[id] += 1
        self.wants_drafts = tokens / cost > wanted
        if self.wants_drafts and not in_flight:
            self.drafts = {id: drafts[id][:count] for id, count in counts.items()}

    def shorten(self, ids: Iterable[int]) -> None:
        """The grammars of these sequences could not make their masks in time."""
        for id in ids:
            if id in self.drafts:
                self._proposers[id].most //= 2

    def _offers(
        self, running: Iterable[Sequence], least: float
    ) -> tuple[dict[int, list[int]], list[tuple[float, int]]]:
        """Each sequence's drafts by its id, and the odds of every draft token with that id."""
        drafts: dict[int, list[int]] = {}
        ranked: list[tuple[float, int]] = []
        for sequence in running:
            if not sequence.decoding:
                continue
            for ahead, (token, odds) in enumerate(self._proposers[sequence.id].propose(least), 1):
                samples = sequence.length + ahead  # the position that its row samples
                if token in sequence.stops or samples >= sequence.limit:
                    break
                if samples == sequence.prompt_length + sequence.sampling.min_new_tokens:
                    break  # a request slot bans its stop tokens in all its rows or in none
                drafts.setdefault(sequence.id, []).append(token)
                ranked.append((odds, sequence.id))
        return drafts, ranked
