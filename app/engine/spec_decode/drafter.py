"""The drafter: which sequences get rows for draft tokens, and which tokens those rows turn out to hold."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loramux.app.common.messages import EngineSettings, Output
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.depths import Floats, RowPrices, choose_depths
from loramux.app.engine.spec_decode.memories import Memories
from loramux.app.engine.spec_decode.source import Draft

PROBE = 8  # while no draft gets a row, one token is guessed in so many steps, to see whether that has changed
FIRST_PROBES = 4  # and in each of a batch's first steps
LEAST_ODDS = 0.05  # below which a token is not worth even a row that is there anyway
FADING = 31 / 32  # what is left of a sequence's record after each further guess
FIRST_TRIES = 3.0  # the weight of the rate that it begins with: its memory's, or one of these
PREDICTION_RATE, HEAD_RATE, GRAMMAR_RATE = 0.9, 0.6, 0.5
RECOVERY = 1 / 8  # of a token: what a depth that was shortened gets back with each step
NO_DRAFT = Draft([], [])


class Guessing(NamedTuple):
    """What is to be guessed once a step is sampled."""

    depth: int
    least: float  # odds
    depths: dict[int, int]  # the next step's rows for them, by id, if it is planned while this one runs


@dataclass(slots=True)
class _Record:
    """How well a sequence has been guessed, whether or not the drafts were run, and its last draft."""

    rates: list[float]  # the shares of right guesses: of first tokens, and of those that follow a right one
    most: float  # rows that it may have
    tries: list[float] = field(default_factory=lambda: [FIRST_TRIES] * 2)
    draft: Draft = NO_DRAFT
    asked: int = 0  # the depth that was asked of that draft
    start: int = 0  # its position

    def score(self, came: list[int]) -> None:
        """A token that nothing was guessed for counts as a wrong one."""
        guessed = self.draft.tokens
        for n, token in enumerate(came[: self.asked]):
            right = n < len(guessed) and guessed[n] == token
            self.tries[n > 0] = tries = FADING * self.tries[n > 0] + 1
            self.rates[n > 0] += (right - self.rates[n > 0]) / tries
            if not right:
                break


class Drafter:
    """Works in integers. The engine calls `plan` when it launches a step, and `record` when one has finished.

    A step that is scheduled while another runs gets rows by each sequence's record, and the device fills them. The
    host learns with what from the earlier step's result, which is in time to sample the later one. With no step in
    flight the drafts are known already, and get rows by their own odds.
    """

    def __init__(
        self, settings: EngineSettings, memories: Memories, prices: RowPrices, overlap: bool, ahead: bool
    ) -> None:
        """With `ahead`, even a step that has drafts overlaps the next."""
        self.depths: dict[int, int] = {}  # rows for the next step to be scheduled, by id
        self.drafts: dict[int, list[int]] = {}  # tokens for the next step to be sampled, by id
        self._most, self._rows = settings.speculate, settings.max_decoding
        self._memories, self._prices, self._overlap, self._ahead = memories, prices, overlap, ahead
        self._least_rate = HEAD_RATE if settings.draft else 0.0  # that a sequence begins with
        self._records: dict[int, _Record] = {}
        self._drafted = False  # whether the last step to be launched has drafts
        self._guessed = False  # whether the last one to finish made any
        self._rested = PROBE  # steps since one did

    def holds_up(self, step: SchedulerOutput) -> bool:
        """Whether the next step must wait for this one's result."""
        return bool(step.drafts) and not self._ahead

    def plan(self, step: SchedulerOutput, running: Collection[Sequence]) -> Guessing | None:
        """If it returns anything, the step must be sampled only once the one before it has been recorded."""
        unsettled, self._drafted, self.depths = self._drafted or bool(step.drafts), bool(step.drafts), {}
        sampled, room = step.sampled, self._room(step.sampled, running)
        if not (self._most and sampled and (room or unsettled)):
            return None
        known = self._records
        self._records = records = {each.id: known.get(each.id) or self._new_record(each) for each in running}
        self._rested += 1
        if not self._overlap or self.holds_up(step):
            prices = self._prices_for(sampled, room := max(room, 1))
            least = len(sampled) * (prices[-1] - prices[0]) / room / prices[0]  # what a row costs, in tokens
            return Guessing(self._most, max(float(least), 0.0), {}) if least < 1 or unsettled else None
        rates = [records[each.id].rates for each in sampled]
        if room and max(rates)[0] > LEAST_ODDS:
            first, later = np.array(rates).T
            self.depths = self._choose(sampled, first[:, None] * np.power.outer(later, np.arange(self._most)), room)
        young = sampled[0].length - sampled[0].prompt_length <= FIRST_PROBES  # and so are all the others
        if not (self.depths or unsettled or young or self._rested >= PROBE):
            return None
        self._rested = 0
        return Guessing(min(max(self.depths.values(), default=0) + 1, self._most), LEAST_ODDS, self.depths)

    def fill(self, step: SchedulerOutput) -> None:
        """Tell a step that is about to be sampled what its rows hold. Any that are left over are void."""
        for place, draft in step.drafts.items():
            draft.tokens[:] = self.drafts.get(step.sampled[place].id, [])[: draft.rows]

    def record(self, step: SchedulerOutput, outputs: list[Output], asked: Guessing | None, made: list[Draft]) -> None:
        """Score the drafts that a finished step has tested, mark those that were predicted, and keep the new ones."""
        self._memories.note(step.sampled)
        self.drafts = {}
        if asked or self._guessed:
            given = {output.id: output for output in outputs if output.tokens}
            for place, sequence in enumerate(step.sampled):
                if record := self._records.get(sequence.id):
                    if output := given.get(sequence.id):
                        self._score(sequence, record, output, len(step.drafts[place][0]) if place in step.drafts else 0)
                    record.draft, record.asked = NO_DRAFT, 0
                    if asked and output and not output.finish:
                        record.draft, record.asked = _usable(made[place], sequence), asked.depth
                        record.start = len(sequence.tokens)
                        if depth := asked.depths.get(sequence.id):
                            self.drafts[sequence.id] = record.draft.tokens[:depth]
        self._guessed = asked is not None

    def replan(self, running: Collection[Sequence]) -> None:
        """With no step in flight."""
        self._drafted, self.depths, self.drafts = False, {}, {}
        decoding = [each for each in running if each.decoding] if self._records else []
        if not (room := self._room(decoding, running)):
            return
        odds, drafts = np.zeros((len(decoding), self._most)), {}
        for place, sequence in enumerate(decoding):
            if (record := self._records.get(sequence.id)) and record.start == len(sequence.tokens):
                drafts[sequence.id], own = record.draft.tokens, record.draft.odds
                odds[place, : len(own)] = own
        self.depths = self._choose(decoding, odds, room)
        self.drafts = {id: drafts[id][:depth] for id, depth in self.depths.items()}

    def shorten(self, ids: Iterable[int]) -> None:
        """The grammars of these sequences could not make their masks in time."""
        for id in ids:
            if self.drafts.get(id) and id in self._records:
                self._records[id].most //= 2

    def _new_record(self, sequence: Sequence) -> _Record:
        prompt = sequence.prompt
        habit = 0.0 if prompt.memory is None else self._memories.rates.get(prompt.memory, 0.0)
        asked = PREDICTION_RATE * bool(prompt.prediction), GRAMMAR_RATE * bool(prompt.grammar)
        return _Record([max(habit, self._least_rate, *asked)] * 2, self._most)

    def _score(self, sequence: Sequence, record: _Record, output: Output, ran: int) -> None:
        record.most = min(record.most + RECOVERY, self._most)
        if record.asked and record.start + len(output.tokens) == len(sequence.tokens):
            record.score(output.tokens)
            self._memories.note_rate(sequence.prompt.memory, record.rates[0])
            output.predicted = record.draft.predicted % (1 << ran)

    def _room(self, decoding: list[Sequence], running: Collection[Sequence]) -> int:
        """Draft tokens take the rows that `max_running` leaves free, so the runner's buffers and graphs hold them."""
        return max(min(self._rows - len(running), len(decoding) * self._most), 0)

    def _prices_for(self, sequences: list[Sequence], room: int) -> Floats:
        return self._prices.of(len(sequences), sum([each.length for each in sequences]), room)

    def _choose(self, sequences: list[Sequence], odds: Floats, room: int) -> dict[int, int]:
        most = [record.most if (record := self._records.get(each.id)) else 0 for each in sequences]
        odds[np.less.outer(most, np.arange(1, self._most + 1))] = 0
        depths = choose_depths(odds, self._prices_for(sequences, room))
        return {each.id: depth for each, depth in zip(sequences, depths, strict=True) if depth}


def _usable(draft: Draft, sequence: Sequence) -> Draft:
    """The draft up to a token that would end the sequence, or after which it may first end."""
    tokens, length = draft.tokens, len(sequence.tokens)
    count, may_stop = sequence.limit - length - 1, sequence.prompt_length + sequence.sampling.min_new_tokens
    if may_stop > length:  # a request slot bans its stop tokens in all its rows or in none
        count = min(count, may_stop - length - 1)
    size = sequence.prompt.vocab_size  # a head may guess the padding past it
    if not sequence.stops.isdisjoint(tokens) or (tokens and max(tokens) >= size):
        count = min(count, next(n for n, token in enumerate(tokens) if token in sequence.stops or token >= size))
    return draft if count >= len(tokens) else Draft(tokens[:count], draft.odds[:count], draft.predicted)
