"""Matchers on threads. Compiling has threads of its own, so it never delays a running sequence's masks."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial

from loramux.app.common.errors import Problem
from loramux.app.common.messages import Failure, Grammar
from loramux.app.engine.structured_output.lanes import Lanes
from loramux.app.engine.structured_output.matcher import CompiledGrammar, Matcher, load_vocabulary
from loramux.app.engine.structured_output.protocol import Advance, Answer, Compile, End, Forget, Orders, Start
from loramux.app.engine.structured_output.trial import KEPT_VOCABULARIES, Trials

COMPILING_THREADS = 4
A_TENANT = COMPILING_THREADS - 1  # grammars that it may compile at once, so that a thread is left for the others
MASKING_THREADS = 8
CRASHED = Failure("internal_error", "The grammar could not be run. The server's log has the cause.")


@dataclass(slots=True)
class Guided:
    """A sequence that follows a grammar."""

    start: Start
    compiled: Future[CompiledGrammar]
    matcher: Matcher | None = None  # made for its first mask

    def masks(self, tokens: list[int], guesses: list[int]) -> list[bytes]:
        self.matcher = self.matcher or Matcher(self.compiled.result(), self.start)
        self.matcher.advance(tokens)
        return self.matcher.masks(guesses)


class Worker:
    def __init__(self, send: Callable[[Answer], None]) -> None:
        """Any thread may call `send`."""
        self._send = send
        self._grammars: dict[int, Future[CompiledGrammar]] = {}
        self._sequences: dict[int, Guided] = {}
        self._loading = threading.Lock()
        self._vocabulary = lru_cache(KEPT_VOCABULARIES)(load_vocabulary)
        self._trials = Trials()
        self._compiling = Lanes(COMPILING_THREADS)
        self._masking = Lanes(MASKING_THREADS)  # a lane for each compiled grammar, which serves one thread at a time

    def take(self, orders: Orders) -> None:
        for order in orders:
            match order:
                case Advance():
                    self._ask(self._sequences[order.id], order.tokens, order.guesses)
                case Compile():
                    self._grammars[order.number] = compiled = Future[CompiledGrammar]()
                    lane = order.tenant, hash(order.grammar) % A_TENANT
                    self._compiling.add(lane, partial(self._compile, order.grammar, compiled))
                case Forget():
                    self._grammars.pop(order.number).cancel()
                case Start():
                    self._sequences[order.id] = Guided(order, self._grammars[order.grammar])
                    self._grammars[order.grammar].add_done_callback(partial(self._ask_first, order.id))
                case End():
                    del self._sequences[order.id]

    def _compile(self, grammar: Grammar, compiled: Future[CompiledGrammar]) -> None:
        if not compiled.set_running_or_notify_cancel():
            return
        try:
            with self._trials.trying(grammar), self._loading:
                vocabulary = self._vocabulary(grammar.tokenizer_file, grammar.eos_ids)
            compiled.set_result(CompiledGrammar(vocabulary, grammar))
        except BaseException as error:  # a panic in Rust is no Exception
            compiled.set_exception(error)

    def _ask_first(self, id: int, _: Future[CompiledGrammar]) -> None:
        if sequence := self._sequences.get(id):
            self._ask(sequence, [], [])

    def _ask(self, sequence: Guided, tokens: list[int], guesses: list[int]) -> None:
        self._masking.add(sequence.start.grammar, partial(self._answer, sequence, tokens, guesses))

    def _answer(self, sequence: Guided, tokens: list[int], guesses: list[int]) -> None:
        if (id := sequence.start.id) not in self._sequences:  # it has ended meanwhile
            return
        try:
            self._send(Answer(id, sequence.masks(tokens, guesses)))
        except Problem as problem:
            self._send(Answer(id, failure=Failure(problem.code, problem.detail)))
        except BaseException:
            traceback.print_exc()
            self._send(Answer(id, failure=CRASHED))
