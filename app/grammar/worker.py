"""Matchers on threads. Compiling has threads of its own, so it never delays a running sequence's masks."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import NoReturn, TypeVar

from loramux.app.errors import Problem
from loramux.app.grammar.matcher import CompiledGrammar, Matcher, load_vocabulary
from loramux.app.grammar.protocol import Advance, Answer, Compile, End, Forget, Orders, Start
from loramux.app.grammar.trial import KEPT_VOCABULARIES, Trials
from loramux.app.messages import Failure, Grammar

T = TypeVar("T")
Lane = tuple[str, int]  # a tenant, and one of its lanes

COMPILING_THREADS = 4
LANES = COMPILING_THREADS - 1  # of a tenant. Each compiles one grammar at a time, so a thread is left for the others
MASKING_THREADS = 8
CRASHED = Failure(500, "internal_error", "The grammar could not be run. The server's log has the cause.")


class Worker:
    def __init__(self, send: Callable[[Answer], None]) -> None:
        """Any thread may call `send`."""
        self._send = send
        self._grammars: dict[int, Future[CompiledGrammar]] = {}
        self._matchers: dict[int, Matcher | None] = {}  # None: it waits for its grammar
        self._lanes: dict[Lane, deque[tuple[Grammar, Future[CompiledGrammar]]]] = {}  # they take turns
        self._lock = threading.Lock()  # for changes to those two
        self._loading = threading.Lock()
        self._vocabulary = lru_cache(KEPT_VOCABULARIES)(load_vocabulary)
        self._trials = Trials()
        self._turns: SimpleQueue[Lane] = SimpleQueue()
        self._jobs: SimpleQueue[tuple[int, Callable[[], list[bytes] | None]]] = SimpleQueue()
        _start_threads(COMPILING_THREADS, self._turns, self._take_turn)
        _start_threads(MASKING_THREADS, self._jobs, lambda job: self._answer(*job))

    def take(self, orders: Orders) -> None:
        for order in orders:
            match order:
                case Advance():
                    self._jobs.put((order.id, partial(self._advance, order)))
                case Compile():
                    self._enqueue(order)
                case Forget():
                    self._grammars.pop(order.number).cancel()
                case Start():
                    self._matchers[order.id] = None
                    self._grammars[order.grammar].add_done_callback(partial(self._start_soon, order))
                case End():
                    with self._lock:
                        del self._matchers[order.id]

    def _enqueue(self, order: Compile) -> None:
        self._grammars[order.number] = compiled = Future()
        lane = order.tenant, hash(order.grammar) % LANES
        with self._lock:
            if lane not in self._lanes:
                self._turns.put(lane)
            self._lanes.setdefault(lane, deque()).append((order.grammar, compiled))

    def _take_turn(self, lane: Lane) -> None:
        with self._lock:
            grammar, compiled = self._lanes[lane].popleft()
        if compiled.set_running_or_notify_cancel():
            try:
                compiled.set_result(self._compile(grammar))
            except BaseException as error:  # a panic in Rust is no Exception
                compiled.set_exception(error)
        with self._lock:
            if self._lanes[lane]:
                self._turns.put(lane)
            else:
                del self._lanes[lane]

    def _compile(self, grammar: Grammar) -> CompiledGrammar:
        with self._trials.trying(grammar), self._loading:
            vocabulary = self._vocabulary(grammar.tokenizer_file, grammar.eos_ids)
        return CompiledGrammar(vocabulary, grammar)

    def _start_soon(self, order: Start, compiled: Future[CompiledGrammar]) -> None:
        if not compiled.cancelled():
            self._jobs.put((order.id, partial(self._start, order, compiled)))

    def _start(self, order: Start, compiled: Future[CompiledGrammar]) -> list[bytes] | None:
        with compiled.result().lock:
            matcher = Matcher(compiled.result(), order)
            with self._lock:
                if order.id not in self._matchers:
                    return None
                self._matchers[order.id] = matcher
            return matcher.masks([])

    def _advance(self, order: Advance) -> list[bytes] | None:
        if not (matcher := self._matchers.get(order.id)):
            return None
        with matcher.compiled.lock:
            matcher.advance(order.tokens)
            return matcher.masks(order.guesses)

    def _answer(self, id: int, make_masks: Callable[[], list[bytes] | None]) -> None:
        """`make_masks` gives None for a sequence that has ended meanwhile."""
        try:
            if masks := make_masks():
                self._send(Answer(id, masks))
        except Problem as problem:
            self._send(Answer(id, failure=Failure(problem.status, problem.code, problem.detail)))
        except BaseException:
            traceback.print_exc()
            self._send(Answer(id, failure=CRASHED))


def _start_threads(count: int, jobs: SimpleQueue[T], run: Callable[[T], None]) -> None:
    def work() -> NoReturn:
        while True:
            run(jobs.get())

    for _ in range(count):
        threading.Thread(target=work, daemon=True).start()
