"""The sequences that follow grammars, and the mask for each one's next token."""

import time

from loramux.app.engine.scheduler import Scheduler
from loramux.app.engine.sequence import Sequence
from loramux.app.grammar.client import GrammarProcess
from loramux.app.grammar.protocol import Advance, End, Orders, Start
from loramux.app.messages import Failure, Output, Submit

LOST = Failure(503, "grammar_process_failed", "The process that runs grammars has ended. Send the request again.")


class Guides:
    """Each sequence here either has its mask, awaits it, or has a token on the way that was drawn with it."""

    def __init__(self, scheduler: Scheduler, max_wait: float) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.masks: dict[int, list[bytes]] = {}  # for the next token, and for the one after each guess
        self.asked = 0.0  # when masks were last asked for, by time.perf_counter
        self.worker: GrammarProcess | None = None  # started for the first grammar
        self._awaited: dict[int, float] = {}  # oldest first, with when each was asked for
        self._scheduler = scheduler
        self._max_wait = max_wait

    def start(self, sequence: Sequence, request: Submit) -> None:
        assert request.grammar
        if self.worker:
            self._check_alive(self.worker)
        try:
            self.worker = self.worker or GrammarProcess()
        except OSError as error:
            detail = f"The process that runs grammars cannot start: {error.strerror}. Retry later."
            return self._scheduler.cancel(sequence.id, Failure(503, "grammar_process_failed", detail))
        self.sequences[sequence.id], self._awaited[sequence.id] = sequence, time.perf_counter()
        stops, least = request.sampling.stop_token_ids, request.sampling.min_new_tokens
        self.worker.send([Start(request.id, request.grammar, request.vocab_size, stops, least)])

    def follow(self, outputs: list[Output], guesses: dict[int, list[int]]) -> None:
        """Ask for the masks that come after these tokens, and after the guesses that the next step may run."""
        orders: Orders = []
        now = time.perf_counter()
        for output in outputs:
            if (id := output.id) not in self.sequences:
                continue
            if output.finish:
                del self.sequences[id]
                self.masks.pop(id, None)
                self._awaited.pop(id, None)
                orders.append(End(id))
            else:
                self.asked = self._awaited[id] = now
                orders.append(Advance(id, output.tokens, guesses.get(id, [])))
        if orders and self.worker:
            self.worker.send(orders)

    def receive(self, wait_ms: int = 0) -> None:
        if not (self._awaited and self.worker):
            return
        answers = self.worker.receive(wait_ms)
        for answer in answers:
            if self._awaited.pop(answer.id, None) is None:
                continue
            if answer.failure:
                self._scheduler.cancel(answer.id, answer.failure)
            else:
                self.masks[answer.id] = answer.masks
                self.sequences[answer.id].held = False
        if not answers:
            self._check_alive(self.worker)
        self._expire()

    def ready(self, sequences: list[Sequence]) -> bool:
        return all(each.id in self.masks or each.ended for each in reversed(sequences))

    def _expire(self) -> None:
        limit = time.perf_counter() - self._max_wait
        while self._awaited and self._awaited[id := next(iter(self._awaited))] < limit:
            del self._awaited[id]
            detail = f"The request waited {self._max_wait:g} s for its grammar. Retry later, or simplify the grammar."
            self._scheduler.cancel(id, Failure(429, "queue_timeout", detail))

    def _check_alive(self, worker: GrammarProcess) -> None:
        if worker.process.poll() is not None:
            worker.close()
            for id in self.sequences:
                self._scheduler.cancel(id, LOST)
            self.worker = None
            for each in (self.sequences, self.masks, self._awaited):
                each.clear()
