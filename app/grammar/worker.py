"""Matchers on threads. Compiling has threads of its own, so it never delays a running sequence's masks."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from queue import SimpleQueue
from typing import NoReturn, TypeVar

from llguidance import LLTokenizer

from loramux.app.errors import Problem
from loramux.app.grammar.matcher import Matcher, load_vocabulary
from loramux.app.grammar.protocol import Advance, Answer, End, Orders, Start
from loramux.app.grammar.trial import try_out
from loramux.app.messages import Failure, Grammar
from loramux.app.recent import Recent

T = TypeVar("T")
Order = TypeVar("Order", Start, Advance)

COMPILING_THREADS = 4
MASKING_THREADS = 8
KEPT_VOCABULARIES = 8
KEPT_TRIALS = 4096
CRASHED = Failure(500, "internal_error", "The grammar could not be run. The server's log has the cause.")


class Worker:
    def __init__(self, send: Callable[[Answer], None]) -> None:
        """Any thread may call `send`."""
        self._send = send
        self._matchers: dict[int, Matcher | None] = {}  # None: it waits to be compiled
        self._lanes: dict[Grammar, deque[Start]] = {}  # they take turns, so a large `n` does not hold up the rest
        self._tried: Recent[int, None] = Recent(KEPT_TRIALS)  # hashes of the grammars that passed their trials
        self._lock = threading.Lock()  # for changes to those three
        self._loading = threading.Lock()
        self._vocabulary = lru_cache(KEPT_VOCABULARIES)(load_vocabulary)
        self._turns: SimpleQueue[Grammar] = SimpleQueue()
        self._advances: SimpleQueue[Advance] = SimpleQueue()
        _start_threads(COMPILING_THREADS, self._turns, self._take_turn)
        _start_threads(MASKING_THREADS, self._advances, lambda order: self._answer(self._advance, order))

    def take(self, orders: Orders) -> None:
        for order in orders:
            if isinstance(order, Advance):
                self._advances.put(order)
                continue
            with self._lock:
                if isinstance(order, End):
                    del self._matchers[order.id]
                    continue
                self._matchers[order.id] = None
                if order.grammar not in self._lanes:
                    self._turns.put(order.grammar)
                self._lanes.setdefault(order.grammar, deque()).append(order)

    def _take_turn(self, grammar: Grammar) -> None:
        with self._lock:
            lane = self._lanes[grammar]
            start = lane.popleft()
        self._answer(self._compile, start)
        with self._lock:
            if lane:
                self._turns.put(grammar)
            else:
                del self._lanes[grammar]

    def _compile(self, start: Start) -> Matcher | None:
        if start.id not in self._matchers:
            return None
        with self._loading:
            vocabulary = self._vocabulary(start.grammar.tokenizer_file, start.grammar.eos_ids)
        self._check(vocabulary, start)
        matcher = Matcher(vocabulary, start)
        with self._lock:
            if start.id not in self._matchers:
                return None
            self._matchers[start.id] = matcher
        return matcher

    def _check(self, vocabulary: LLTokenizer, start: Start) -> None:
        if (key := hash(start.grammar)) not in self._tried:
            try_out(vocabulary, start)
        with self._lock:
            self._tried.keep(key, None)

    def _advance(self, order: Advance) -> Matcher | None:
        if matcher := self._matchers.get(order.id):
            matcher.advance(order.tokens)
        return matcher

    def _answer(self, prepare: Callable[[Order], Matcher | None], order: Order) -> None:
        """`prepare` gives None for a sequence that has ended meanwhile."""
        try:
            if matcher := prepare(order):
                self._send(Answer(order.id, matcher.masks(order.guesses if isinstance(order, Advance) else [])))
        except Problem as problem:
            self._send(Answer(order.id, failure=Failure(problem.status, problem.code, problem.detail)))
        except BaseException:  # a panic in Rust is no Exception
            traceback.print_exc()
            self._send(Answer(order.id, failure=CRASHED))


def _start_threads(count: int, jobs: SimpleQueue[T], run: Callable[[T], None]) -> None:
    def work() -> NoReturn:
        while True:
            run(jobs.get())

    for _ in range(count):
        threading.Thread(target=work, daemon=True).start()
