"""A new grammar's first compilation, in a process that can be lost.

A few kilobytes of schema can keep llguidance busy for hours or overflow its stack, and a thread survives neither.
The process is started afresh and never forked, as a fork would copy the locks that other threads hold.
"""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cachetools import LRUCache, cached

from loramux.app.common.child_process import Child, Parent, python_module
from loramux.app.common.errors import Problem
from loramux.app.common.messages import Grammar
from loramux.app.engine.structured_output.matcher import CompiledGrammar, load_vocabulary

COMMAND = python_module("loramux.app.engine.structured_output.trial")
CPU_SECONDS = 2.0
WALL_SECONDS = 60.0  # past this the process is stuck or starved, which says nothing of the grammar
KEPT_TRIALS = 4096
KEPT_VOCABULARIES = 8
CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT  # how an overflowing stack ends a process

cached_vocabulary = cached(LRUCache(KEPT_VOCABULARIES))(load_vocabulary)  # for one thread at a time


class TrialProcess(Child[None, Grammar]):
    """A process that compiles the grammars that it is sent. It answers when it starts on one, and when it has ended."""

    def __init__(self) -> None:
        super().__init__(COMMAND, None, None)

    def await_verdict(self, name: str) -> None:
        """Raises Problem unless compiling ends in time, whether in a matcher or in an error."""
        began = self._answered()
        if began and self._answered():
            return
        self.close()
        status = self.process.returncode
        if began and -status == signal.SIGPROF:
            cause = f"takes more than {CPU_SECONDS:g} s to compile"
        elif began and -status in CRASHES:
            cause = "is too deep or too large to compile"
        else:
            raise _our_fault("has stalled or ended")
        raise Problem("invalid_grammar", f"The {name} {cause}. Simplify it.")

    def _answered(self) -> bool:
        try:
            self.receive(WALL_SECONDS)
        except (EOFError, TimeoutError):
            return False
        return True


class Trials:
    """The pool of trial processes. Each thread that tries a grammar gets one, which is kept for the next."""

    def __init__(self) -> None:
        self._idle: list[TrialProcess] = []
        self._passed: LRUCache[int, None] = LRUCache(KEPT_TRIALS)  # hashes of grammars
        self._lock = threading.Lock()

    @contextmanager
    def trying(self, grammar: Grammar) -> Iterator[None]:
        """The trial runs beside the block, whose end waits for it and raises its Problem."""
        if (key := hash(grammar)) in self._passed:
            yield
        else:
            process = self._take()
            process.send(grammar)
            try:
                yield
            finally:
                process.await_verdict(grammar.name)
                self._idle.append(process)
        with self._lock:
            self._passed[key] = None

    def _take(self) -> TrialProcess:
        with self._lock:
            while self._idle:
                if (idle := self._idle.pop()).process.poll() is None:
                    return idle
                idle.close()
        try:
            return TrialProcess()
        except OSError as error:
            raise _our_fault(f"cannot start: {error.strerror}") from error


def _our_fault(what: str) -> Problem:
    return Problem("grammar_process_failed", f"The process that tries new grammars {what}. Send the request again.")


def _serve(parent: Parent[Grammar, None]) -> None:
    """Until the grammar process ends. Only a crash or the timer matters: that process meets any error itself."""
    while True:
        grammar, vocabulary = parent.receive(), None
        with suppress(Problem):
            vocabulary = cached_vocabulary(grammar.tokenizer_file, grammar.eos_ids)
        parent.send(None)
        if vocabulary:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            with suppress(BaseException):  # a panic in Rust is no Exception
                CompiledGrammar(vocabulary, grammar)
            signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(None)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_serve, args=[Parent(None, Grammar)]).start()  # with a compiling thread's stack
