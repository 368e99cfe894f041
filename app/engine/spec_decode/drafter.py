"""Which guesses are worth their rows, and their place in a plan."""

from collections import Counter

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.scheduler.scheduler import Scheduler, SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE
from loramux.app.engine.spec_decode.draft_tokens import DraftTokens
from loramux.app.engine.spec_decode.ngram_proposer import NgramProposer

# A step is taken to cost its rows, and so many more for reading the weights. Lower values guess less.
STEP_ROWS = {"cuda": 64, "cpu": 8}
STALL = 0.25  # how much longer a step takes when the next cannot be planned while it runs
RELUCTANCE = 1.5  # times that, to give up the overlap: the first step with guesses has a stall on either side


class Drafter:
    """The next positions depend on how many guesses were right, so a step with guesses overlaps no other.

    Guesses take the rows that `max_running` leaves free. The runner's buffers and graphs therefore hold them.
    """

    def __init__(self, settings: EngineSettings, scheduler: Scheduler, overlap: bool) -> None:
        self.pays = False  # whether the next step should have guesses
        self.guesses: dict[int, list[int]] = {}  # for that step, by id
        self.guessed = 0  # rows since the start
        self._scheduler = scheduler
        self._most = settings.speculate
        self._rows = min(settings.max_running, settings.max_step_tokens)
        self._step_rows = STEP_ROWS[settings.device]
        self._stall = STALL if overlap else 0.0
        self._guessers: dict[Sequence, NgramProposer] = {}

    def choose(self, in_flight: bool) -> None:
        """Take the likeliest guesses while each raises the tokens for a step's cost, if all outweigh the stall.

        With a step in flight the texts lack their last tokens, so this only tells whether to wait for those.
        """
        if not self._most:
            return
        running = self._scheduler.running.values()
        decoding = sum(each.decoding for each in running)
        tokens, cost = float(decoding), self._step_rows + decoding
        wanted = tokens / cost * (1 + self._stall * (RELUCTANCE if in_flight else 1))
        room = min(self._rows - len(running), decoding * self._most)
        self.pays, self.guesses = False, {}
        if (tokens + room) / (cost + room) <= wanted:  # not even if all were right
            self._guessers.clear()
            return
        known, most = self._guessers, self._most
        self._guessers = {each: known.get(each) or NgramProposer(each.tokens, most) for each in running}
        guesses, ranked = self._offers(least=tokens / cost)
        counts: Counter[int] = Counter()
        for odds, id in sorted(ranked, reverse=True)[:room]:
            if odds <= tokens / cost:
                break
            tokens, cost = tokens + odds, cost + 1
            counts[id] += 1
        self.pays = tokens / cost > wanted
        if self.pays and not in_flight:
            self.guesses = {id: guesses[id][:count] for id, count in counts.items()}

    def add_to(self, plan: SchedulerOutput) -> None:
        """After the plan's own spans and draws, as far as its prompts and the free pages leave room."""
        for row, sequence in enumerate(plan.drawing[: len(plan.drawing) - len(plan.fresh)]):
            tokens = self.guesses.get(sequence.id, [])[: min(plan.budget, self._rows - len(plan.spans))]
            while (fit := len(sequence.pages) * PAGE_SIZE - sequence.computed) < len(tokens):
                if not self._scheduler.spare_page(sequence):
                    del tokens[fit:]
            if not tokens:
                continue
            span = plan.spans[row]
            plan.spans += [span._replace(tokens=[id], start=at) for at, id in enumerate(tokens, sequence.computed)]
            plan.guesses[row] = DraftTokens(sequence, tokens, len(plan.rows))
            plan.rows += range(plan.wanted, plan.wanted + len(tokens))
            plan.wanted += len(tokens)
            plan.budget -= len(tokens)
            self.guessed += len(tokens)

    def shorten(self, sequence: Sequence) -> None:
        """Its grammar could not make so many masks in time."""
        self._guessers[sequence].most //= 2

    def _offers(self, least: float) -> tuple[dict[int, list[int]], list[tuple[float, int]]]:
        """Each sequence's guesses by its id, and the odds of every guess with that id."""
        guesses: dict[int, list[int]] = {}
        ranked: list[tuple[float, int]] = []
        for sequence, guesser in self._guessers.items():
            if not sequence.decoding:
                continue
            guesser.read()
            for ahead, (token, odds) in enumerate(guesser.guesses(least), 1):
                draws = sequence.length + ahead  # the position that its row draws
                if token in sequence.stops or draws >= sequence.limit:
                    break
                if draws == sequence.prompt_length + sequence.sampling.min_new_tokens:
                    break  # a seat bans its stop tokens in all its rows or in none
                guesses.setdefault(sequence.id, []).append(token)
                ranked.append((odds, sequence.id))
        return guesses, ranked
