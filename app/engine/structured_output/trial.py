"""A new grammar's first compilation, in a process that can be lost.

A few kilobytes of schema can keep llguidance busy for hours or overflow its stack, and a thread survives neither.
The process is started afresh and never forked, as a fork would copy the locks that other threads hold.
"""

import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe

import msgspec

from loramux.app.common.errors import Problem
from loramux.app.common.messages import Grammar
from loramux.app.common.recent import Recent
from loramux.app.engine.structured_output.matcher import CompiledGrammar, load_vocabulary

COMMAND = (sys.executable, "-P", "-m", "loramux.app.engine.structured_output.trial")
CPU_SECONDS = 2.0
WALL_SECONDS = 60.0  # past this the process is stuck or starved, which says nothing of the grammar
KEPT_TRIALS = 4096
KEPT_VOCABULARIES = 8
CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT  # how an overflowing stack ends a process


class TrialProcess:
    """It answers a grammar twice: when it starts to compile, and when it has ended."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            self.process = subprocess.Popen(
                [*COMMAND, str(descriptor)], stdin=subprocess.DEVNULL, pass_fds=[descriptor]
            )

    def send(self, grammar: Grammar) -> None:
        with suppress(OSError):  # `wait` finds that it has ended
            self._pipe.send_bytes(msgspec.msgpack.encode(grammar))

    def wait(self, name: str) -> None:
        """Raises Problem unless compiling ends in time, whether in a matcher or in an error."""
        began = self._answered()
        if began and self._answered():
            return
        status = self.close()
        if began and -status == signal.SIGPROF:
            cause = f"takes more than {CPU_SECONDS:g} s to compile"
        elif began and -status in CRASHES:
            cause = "is too deep or too large to compile"
        else:
            raise _our_fault("has stalled or ended")
        raise Problem("invalid_grammar", f"The {name} {cause}. Simplify it.")

    def close(self) -> int:
        self.process.kill()
        self._pipe.close()
        return self.process.wait()

    def _answered(self) -> bool:
        try:
            return self._pipe.poll(WALL_SECONDS) and self._pipe.recv_bytes() == b""
        except (EOFError, OSError):
            return False


class Trials:
    """Any thread may try a grammar. Each that does so at the same time gets a process, which is kept for the next."""

    def __init__(self) -> None:
        self._idle: list[TrialProcess] = []
        self._passed: Recent[int, None] = Recent(KEPT_TRIALS)  # hashes of grammars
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
                process.wait(grammar.name)
                self._idle.append(process)
        with self._lock:
            self._passed.keep(key, None)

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


def _serve(pipe: Connection) -> None:
    """Until the grammar process ends. Only a crash or the timer matters: that process meets any error itself."""
    vocabularies = lru_cache(KEPT_VOCABULARIES)(load_vocabulary)
    with suppress(EOFError, OSError):
        while True:
            grammar, vocabulary = msgspec.msgpack.decode(pipe.recv_bytes(), type=Grammar), None
            with suppress(Problem):
                vocabulary = vocabularies(grammar.tokenizer_file, grammar.eos_ids)
            pipe.send_bytes(b"")
            if vocabulary:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                with suppress(BaseException):  # a panic in Rust is no Exception
                    CompiledGrammar(vocabulary, grammar)
                signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send_bytes(b"")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_serve, args=[Connection(int(sys.argv[1]))]).start()  # with a compiling thread's stack
