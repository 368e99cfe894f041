"""The structured output manager: the sequences that follow grammars, and the mask for each one's next token."""

import time
from collections.abc import Iterator

from loramux.app.common.messages import Failure, Grammar, Output
from loramux.app.engine.prompt import Group
from loramux.app.engine.scheduler.interface import DraftTokens, MaskProgress, SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.structured_output.client import GrammarProcess
from loramux.app.engine.structured_output.protocol import Advance, Compile, End, ForgetGrammar, Orders, Start

LOST = Failure("grammar_process_failed", "The process that runs grammars has ended. Send the request again.")


class StructuredOutputManager:
    """Asks the grammar process for masks, and keeps them until their step is sampled.

    Each sequence here either has its mask, awaits it, or has a token on the way that was sampled with it.
    """

    def __init__(self, max_wait: float, lookahead: int) -> None:
        """`lookahead` is the most tokens of a forced run, after its first."""
        self.sequences: dict[int, Sequence] = {}
        self.masks: dict[int, list[bytes]] = {}  # for the next token, and for the one after each draft token
        self.forced: dict[
            int, list[list[int]]
        ] = {}  # the run of tokens that each of those masks leaves no choice about
        self.asked = 0.0  # when masks were last asked for, by time.perf_counter
        self.worker: GrammarProcess | None = None  # started for the first grammar
        self._awaited: dict[int, float] = {}  # oldest first, with when each was asked for
        # A group's sequences share each compiled grammar. Its number is the first one's id, and the set has all ids.
        self._compiled: dict[tuple[Group, Grammar], tuple[int, set[int]]] = {}
        self._failed: dict[int, Failure] = {}  # those that no running grammar process knows
        self._max_wait, self._lookahead = max_wait, lookahead

    def start(self, started: list[Sequence]) -> None:
        """Ask for the first masks of those that have grammars. They are made while the prompts run."""
        if not (guided := [each for each in started if each.prompt.grammar]):
            return
        if self.worker:
            self._check_alive(self.worker)
        self.sequences.update((each.id, each) for each in guided)
        try:
            self.worker = self.worker or GrammarProcess()
        except OSError as error:
            detail = f"The process that runs grammars cannot start: {error.strerror}. Retry later."
            self._failed.update((each.id, Failure("grammar_process_failed", detail)) for each in guided)
            return
        orders: Orders = []
        for sequence in guided:
            if (key := _key(sequence)) not in self._compiled:
                self._compiled[key] = sequence.id, set()
                orders.append(Compile(sequence.id, key[1], sequence.group.tenant.name))
            (number, users), sampling = self._compiled[key], sequence.prompt.sampling
            users.add(sequence.id)
            self._awaited[sequence.id] = time.perf_counter()
            stops, least = sampling.stop_token_ids, sampling.min_new_tokens
            orders.append(Start(sequence.id, number, sequence.prompt.vocab_size, stops, least, self._lookahead))
        self.worker.send(orders)

    def advance(self, outputs: list[Output], drafts: dict[int, list[int]]) -> None:
        """Ask for the masks that come after these tokens, and after the drafts that the next step may run."""
        if not self.sequences:
            return
        orders: Orders = []
        now = time.perf_counter()
        for output in outputs:
            if (id := output.id) not in self.sequences:
                continue
            if output.finish:
                orders += self._end(self.sequences.pop(id))
            elif output.tokens and id not in self._failed:
                self.asked = self._awaited[id] = now
                orders.append(Advance(id, output.tokens, drafts.get(id, [])))
        if orders and self.worker:
            self.worker.send(orders)

    def receive(self, wait_ms: int) -> MaskProgress:
        arrived, failed = [], []
        if self._awaited and self.worker:
            answers = self.worker.receive(wait_ms)
            for answer in answers:
                if self._awaited.pop(answer.id, None) is None:
                    continue
                if answer.failure:
                    failed.append((answer.id, answer.failure))
                else:
                    self.masks[answer.id] = answer.masks
                    arrived.append(answer.id)
                    if answer.forced:
                        self.forced[answer.id] = answer.forced
            if not answers:
                self._check_alive(self.worker)
        return MaskProgress(arrived, failed=[*failed, *self._expire(), *self._failed.items()])

    def sequences_in(self, output: SchedulerOutput) -> dict[int, Sequence]:
        """Those that the step samples, by row."""
        return {row: each for row, each in enumerate(output.sampled) if each.prompt.grammar} if self.sequences else {}

    def ready(self, sequences: dict[int, Sequence]) -> bool:
        return all(each.id in self.masks or each.ended for each in reversed(sequences.values()))

    def take_masks(
        self, sequences: dict[int, Sequence], drafts: dict[int, DraftTokens]
    ) -> tuple[dict[int, bytes | None], list[int]]:
        """The masks by row, and the ids of the sequences that missed theirs. A row that has none gets None."""
        masks: dict[int, bytes | None] = {}
        missed = []
        for row, sequence in sequences.items():
            if sequence.ended:
                continue
            own = iter(self.masks.pop(sequence.id, ()))  # they stop at a draft token that the grammar rules out
            masks[row] = next(own, None)
            if masks[row] is None:
                missed.append(sequence.id)
            if draft := drafts.get(row):
                masks |= {draft.row + n: next(own, None) for n in range(len(draft.tokens))}
        return masks, missed

    def _end(self, sequence: Sequence) -> Orders:
        for each in self.masks, self.forced, self._awaited:
            each.pop(sequence.id, None)
        if self._failed.pop(sequence.id, None):  # no process that runs knows of it
            return []
        number, users = self._compiled[_key(sequence)]
        users.remove(sequence.id)
        if users:
            return [End(sequence.id)]
        del self._compiled[_key(sequence)]
        return [End(sequence.id), ForgetGrammar(number)]

    def _expire(self) -> Iterator[tuple[int, Failure]]:
        limit = time.perf_counter() - self._max_wait
        while self._awaited and self._awaited[id := next(iter(self._awaited))] < limit:
            del self._awaited[id]
            detail = f"The request waited {self._max_wait:g} s for its grammar. Retry later, or simplify the grammar."
            yield id, Failure("queue_timeout", detail)

    def _check_alive(self, worker: GrammarProcess) -> None:
        if worker.process.poll() is not None:
            worker.close()
            self._failed.update(dict.fromkeys(self.sequences, LOST))
            self.worker = None
            for each in (self.masks, self._awaited, self._compiled):
                each.clear()


def _key(sequence: Sequence) -> tuple[Group, Grammar]:
    assert sequence.prompt.grammar
    return sequence.group, sequence.prompt.grammar
