"""The grammar process's work: matchers on threads. Compiling has threads of its own, so it never delays a mask."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from loramux.app.common.errors import Problem
from loramux.app.common.messages import Failure, Grammar
from loramux.app.engine.structured_output.lanes import Lanes
from loramux.app.engine.structured_output.matcher import CompiledGrammar, Matcher
from loramux.app.engine.structured_output.protocol import Advance, Answer, Compile, End, ForgetGrammar, Orders, Start
from loramux.app.engine.structured_output.trial import Trials, cached_vocabulary

COMPILING_THREADS = 4
A_TENANT = COMPILING_THREADS - 1  # grammars that it may compile at once, so that a thread is left for the others
MASKING_THREADS = 8
CRASHED = Failure("internal_error", "The grammar could not be run. The server's log has the cause.")


@dataclass(slots=True)
class GuidedSequence:
    """A sequence that follows a grammar."""

    start: Start
    compiled: Future[CompiledGrammar]
    matcher: Matcher | None = None  # made for its first mask

    def answer(self, tokens: list[int], drafts: list[int]) -> Answer:
        self.matcher = self.matcher or Matcher(self.compiled.result(), self.start)
        self.matcher.advance(tokens)
        return self.matcher.answer(drafts)


class GrammarWorker:
    """The grammar process's state: its compiled grammars, and a matcher for each sequence."""

    def __init__(self, send: Callable[[Answer], None]) -> None:
        """Any thread may call `send`."""
        self._send = send
        self._grammars: dict[int, Future[CompiledGrammar]] = {}
        self._sequences: dict[int, GuidedSequence] = {}
        self._loading = threading.Lock()
        self._trials = Trials()
        self._compiling = Lanes(COMPILING_THREADS)
        self._masking = Lanes(MASKING_THREADS)  # a lane for each compiled grammar, which serves one thread at a time

    def take(self, orders: Orders) -> None:
        for order in orders:
            match order:
                case Advance():
                    self._ask(self._sequences[order.id], order.tokens, order.drafts)
                case Compile():
                    self._grammars[order.number] = compiled = Future[CompiledGrammar]()
                    lane = order.tenant, hash(order.grammar) % A_TENANT
                    self._compiling.add(lane, partial(self._compile, order.grammar, compiled))
                case ForgetGrammar():
                    self._grammars.pop(order.number).cancel()
                case Start():
                    self._sequences[order.id] = GuidedSequence(order, self._grammars[order.grammar])
                    self._grammars[order.grammar].add_done_callback(partial(self._ask_first, order.id))
                case End():
                    del self._sequences[order.id]

    def _compile(self, grammar: Grammar, compiled: Future[CompiledGrammar]) -> None:
        if not compiled.set_running_or_notify_cancel():
            return
        try:
            with self._trials.trying(grammar), self._loading:
                vocabulary = cached_vocabulary(grammar.tokenizer_file, grammar.eos_ids)
            compiled.set_result(CompiledGrammar(vocabulary, grammar))
        except BaseException as error:  # a panic in Rust is no Exception
            compiled.set_exception(error)

    def _ask_first(self, id: int, _: Future[CompiledGrammar]) -> None:
        if sequence := self._sequences.get(id):
            self._ask(sequence, [], [])

    def _ask(self, sequence: GuidedSequence, tokens: list[int], drafts: list[int]) -> None:
        self._masking.add(sequence.start.grammar, partial(self._answer, sequence, tokens, drafts))

    def _answer(self, sequence: GuidedSequence, tokens: list[int], drafts: list[int]) -> None:
        if (id := sequence.start.id) not in self._sequences:  # it has ended meanwhile
            return
        try:
            self._send(sequence.answer(tokens, drafts))
        except Problem as problem:
            self._send(Answer(id, failure=Failure(problem.code, problem.detail)))
        except BaseException:
            traceback.print_exc()
            self._send(Answer(id, failure=CRASHED))
