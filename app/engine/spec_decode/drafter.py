"""The drafter of speculative decoding: which draft tokens are worth their rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from loramux.app.common.messages import EngineSettings, ForgetMemory, OpenMemory, Output
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.proposer import Proposer
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory

# A step is taken to cost its rows, and so many more for reading the weights. Lower values draft less.
STEP_ROWS = {"cuda": 64, "cpu": 8}
STALL = 0.25  # how much longer a step takes when the next cannot be scheduled while it runs
RELUCTANCE = 1.5  # times that, to give up the overlap: the first step with drafts has a stall on either side


class Drafter:
    """All that the engine knows of speculation. After each step it calls `record` and `propose`.

    The scheduler then gets `drafts`.
    Draft tokens take the rows that `max_running` leaves free. The runner's buffers and graphs therefore hold them.
    """

    def __init__(self, settings: EngineSettings, overlap: bool, forced: Mapping[int, list[int]]) -> None:
        """`forced` has the tokens that grammars force next, by the ids of sequences."""
        self.wants_drafts = False  # whether the next step should have drafts
        self.drafts: dict[int, list[int]] = {}  # for that step, by id
        self._most = settings.speculate
        self._rows = settings.max_decoding
        self._step_rows = STEP_ROWS[settings.device]
        self._stall = STALL if overlap else 0.0
        self._forced = forced
        self._memories: dict[int, ReplyMemory] = {}
        self._proposers: dict[int, Proposer] = {}

    def handle(self, command: OpenMemory | ForgetMemory) -> None:
        if isinstance(command, OpenMemory):
            self._memories[command.number] = ReplyMemory()
        else:
            del self._memories[command.number]

    def record(self, step: SchedulerOutput, outputs: list[Output]) -> None:
        """Add a finished step's tokens to their memories, and mark in its outputs the drafts that were predicted.

        A reply is learned as it comes, so the work follows the step's rows, and choices learn from each other.
        """
        if not self._most:
            return
        given = {output.id: output for output in outputs if output.tokens}
        for row, sequence in enumerate(step.sampled):
            if not (output := given.get(sequence.id)):
                continue
            if (number := sequence.prompt.memory) in self._memories:
                self._memories[number].learn(sequence.tokens, len(sequence.tokens) - len(output.tokens))
            if draft := step.drafts.get(row):
                output.predicted = self._proposers[sequence.id].predicted % (1 << len(draft.tokens))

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
        self._proposers = {
            each.id: self._proposers.get(each.id) or Proposer(each, self._most, self._memories, self._forced)
            for each in running
            if len(each.tokens) > each.prompt_length
        }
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
                self._proposers[id].shorten()

    def _offers(
        self, running: Iterable[Sequence], least: float
    ) -> tuple[dict[int, list[int]], list[tuple[float, int]]]:
        """Each sequence's drafts by its id, and the odds of every draft token with that id."""
        drafts: dict[int, list[int]] = {}
        ranked: list[tuple[float, int]] = []
        for sequence in running:
            if not (sequence.decoding and sequence.id in self._proposers):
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
