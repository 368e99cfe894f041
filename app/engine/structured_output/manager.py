"""The sequences that follow grammars, and the mask for each one's next token."""

import time
from collections import Counter
from itertools import count

from loramux.app.common.messages import Failure, Grammar, Output
from loramux.app.engine.prompt import Group
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.structured_output.client import GrammarProcess
from loramux.app.engine.structured_output.protocol import Advance, Compile, End, Forget, Orders, Start

LOST = Failure("grammar_process_failed", "The process that runs grammars has ended. Send the request again.")


class StructuredOutputManager:
    """Each sequence here either has its mask, awaits it, or has a token on the way that was drawn with it."""

    def __init__(self, scheduler: Scheduler, max_wait: float) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.masks: dict[int, list[bytes]] = {}  # for the next token, and for the one after each guess
        self.asked = 0.0  # when masks were last asked for, by time.perf_counter
        self.worker: GrammarProcess | None = None  # started for the first grammar
        self._awaited: dict[int, float] = {}  # oldest first, with when each was asked for
        self._compiled: dict[tuple[Group, Grammar], int] = {}  # a group's sequences share each, by this number
        self._users: Counter[int] = Counter()
        self._numbers = count()
        self._failed: dict[int, Failure] = {}  # to be ended, once no plan has them that is not launched yet
        self._scheduler = scheduler
        self._max_wait = max_wait

    def start(self, started: list[Sequence]) -> None:
        """Ask for the first masks of those that have grammars. They are made while the prompts run."""
        if not (guided := [each for each in started if each.guided]):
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
                self._compiled[key] = next(self._numbers)
                orders.append(Compile(self._compiled[key], key[1], sequence.group.tenant.name))
            number, sampling = self._compiled[key], sequence.request.sampling
            self._users[number] += 1
            self._awaited[sequence.id] = time.perf_counter()
            orders.append(
                Start(sequence.id, number, sequence.vocab_size, sampling.stop_token_ids, sampling.min_new_tokens)
            )
        self.worker.send(orders)

    def follow(self, outputs: list[Output], guesses: dict[int, list[int]]) -> None:
        """Ask for the masks that come after these tokens, and after the guesses that the next step may run."""
        orders: Orders = []
        now = time.perf_counter()
        for output in outputs:
            if (id := output.id) not in self.sequences:
                continue
            if output.finish:
                orders += self._end(self.sequences.pop(id))
            elif output.tokens and id not in self._failed:
                self.asked = self._awaited[id] = now
                orders.append(Advance(id, output.tokens, guesses.get(id, [])))
        if orders and self.worker:
            self.worker.send(orders)

    def receive(self, wait_ms: int = 0) -> None:
        if self._awaited and self.worker:
            self._take_answers(self.worker, wait_ms)
        for id, failure in self._failed.items():
            self._scheduler.cancel(id, failure)

    def ready(self, sequences: list[Sequence]) -> bool:
        return all(each.id in self.masks or each.ended for each in reversed(sequences))

    def _take_answers(self, worker: GrammarProcess, wait_ms: int) -> None:
        answers = worker.receive(wait_ms)
        for answer in answers:
            if self._awaited.pop(answer.id, None) is None:
                continue
            if answer.failure:
                self._scheduler.cancel(answer.id, answer.failure)
            else:
                self.masks[answer.id] = answer.masks
                self.sequences[answer.id].held = False
        if not answers:
            self._check_alive(worker)
        self._expire()

    def _end(self, sequence: Sequence) -> Orders:
        self.masks.pop(sequence.id, None)
        self._awaited.pop(sequence.id, None)
        if self._failed.pop(sequence.id, None):  # no process that runs knows of it
            return []
        number = self._compiled[_key(sequence)]
        self._users[number] -= 1
        if self._users[number]:
            return [End(sequence.id)]
        del self._users[number], self._compiled[_key(sequence)]
        return [End(sequence.id), Forget(number)]

    def _expire(self) -> None:
        limit = time.perf_counter() - self._max_wait
        while self._awaited and self._awaited[id := next(iter(self._awaited))] < limit:
            del self._awaited[id]
            detail = f"The request waited {self._max_wait:g} s for its grammar. Retry later, or simplify the grammar."
            self._scheduler.cancel(id, Failure("queue_timeout", detail))

    def _check_alive(self, worker: GrammarProcess) -> None:
        if worker.process.poll() is not None:
            worker.close()
            self._failed.update(dict.fromkeys(self.sequences, LOST))
            self.worker = None
            for each in (self.masks, self._awaited, self._compiled, self._users):
                each.clear()


def _key(sequence: Sequence) -> tuple[Group, Grammar]:
    assert sequence.request.grammar
    return sequence.group, sequence.request.grammar
