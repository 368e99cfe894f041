"""A process that is held to limits on time and memory. An adapter's chat template and tokenizer run in one."""

import asyncio
import os
import pickle
import resource
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import NamedTuple, ParamSpec, TypeVar

import psutil

from loramux.app.common.errors import Problem

P = ParamSpec("P")
T = TypeVar("T")

OVERRUN = signal.SIGPROF  # with no handler it ends the process, even within one long operation of C's
NO_MEMORY = signal.SIGABRT  # how Rust ends a process whose allocation fails
LARGEST = 3 << 30  # a process that has kept more than this from its jobs is replaced
COMMAND = f"import sys; sys.modules['torch'] = None; from {__name__} import work; work()"  # as `keep_torch_out` does
ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "OMP_NUM_THREADS": "1"}


class Limits(NamedTuple):
    """What one job may take."""

    program: str  # "template" or "tokenizer", which starts the code of an error
    seconds: float  # of CPU time
    memory: int
    detail: str  # of the error

    def exceeded(self) -> Problem:
        return Problem(f"{self.program}_too_costly", self.detail)


class Sandbox:
    """It takes one job at a time. Its process starts with the first, and again after one that overran."""

    def __init__(self, max_wait: float = float("inf")) -> None:
        self.lock = threading.RLock()  # held across jobs that must follow each other
        self._max_wait = max_wait
        self._thread = ThreadPoolExecutor(1, "sandbox")
        self._process: Popen[bytes] | None = None

    async def run(self, function: Callable[[], T]) -> T:
        """Run a function that uses `call` on this sandbox's own thread, so that its waiting takes no one else's."""
        asked = time.monotonic()

        def in_turn() -> T:
            if time.monotonic() - asked > self._max_wait:
                detail = f"This key's adapters' templates and tokenizers were busy for {self._max_wait:g} s"
                raise Problem("queue_timeout", f"{detail} (--max-queue-wait). Try again shortly.")
            return function()

        return await asyncio.get_running_loop().run_in_executor(self._thread, in_turn)

    def call(self, limits: Limits, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a module's function in the process. It may raise Problem or ValueError. This blocks."""
        job = pickle.dumps((limits, function, args, kwargs))
        with self.lock:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(job)
                process.stdin.flush()
                reply: T | Exception = pickle.load(process.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                self._stop()
                if -process.returncode in (OVERRUN, NO_MEMORY):
                    raise limits.exceeded() from None
                detail = f"The process that runs adapters' {limits.program}s stopped. It is started again"
                raise Problem(f"{limits.program}_process_failed", f"{detail}: repeat the request.") from None
            if psutil.Process(process.pid).memory_info().rss > LARGEST:
                self._stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _start(self) -> Popen[bytes]:
        self._process = Popen(
            [sys.executable, "-P", "-c", COMMAND],
            stdin=PIPE,  # closes when this process ends, however it does, and the other follows
            stdout=PIPE,
            start_new_session=True,  # Ctrl-C reaches only this process, which lets running requests finish
            env=os.environ | ENVIRONMENT,
        )
        self._end = weakref.finalize(self, _end, self._process)
        return self._process

    def _stop(self) -> None:
        self._process = None
        self._end()


def _end(process: Popen[bytes]) -> None:
    process.kill()  # one that is dying already keeps its own status
    with suppress(BrokenPipeError), process:  # closes its pipes
        process.wait()


def work() -> None:
    """The other process."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    jobs = os.fdopen(0, "rb")
    while jobs.peek(1):
        limits, function, args, kwargs = pickle.load(jobs)  # imports the function's module
        most = psutil.Process().memory_info().vms + limits.memory
        resource.setrlimit(resource.RLIMIT_AS, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
        signal.setitimer(signal.ITIMER_PROF, limits.seconds)
        try:
            reply = function(*args, **kwargs)
        except MemoryError:
            signal.raise_signal(OVERRUN)
        except Problem as problem:
            reply = problem
        except ValueError as error:
            reply = ValueError(str(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        pickle.dump(reply, replies)
        replies.flush()
