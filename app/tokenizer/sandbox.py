"""A process that is held to limits on time and memory. An adapter's chat template and tokenizer run in one."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar, TypeVarTuple

import psutil

from loramux.app.common.child_process import Child, python_module
from loramux.app.common.errors import Problem
from loramux.app.tokenizer.sandbox_process import OVERRUN, SandboxCall, SandboxReply, decode, encode, types_of

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

COMMAND = python_module("loramux.app.tokenizer.sandbox_process")
ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
NO_MEMORY = signal.SIGABRT  # how Rust ends a process whose allocation fails
LARGEST = 3 << 30  # a process that has kept more than this from its jobs is replaced
IDLE_SECONDS = 300.0  # a process that has had no job for this long is ended


class Limits(NamedTuple):
    """What one job may take."""

    program: str  # "template" or "tokenizer", which starts the code of an error
    seconds: float  # of CPU time
    memory: int
    detail: str  # of the error

    def exceeded(self) -> Problem:
        return Problem(f"{self.program}_too_costly", self.detail)


class Sandbox:
    """The handle on such a process, which takes one job at a time.

    The process starts with the first job, and again after it has overrun or been ended for being idle.
    """

    def __init__(self, max_wait: float = float("inf")) -> None:
        self.lock = threading.RLock()  # held across jobs that must follow each other
        self._max_wait = max_wait
        self._thread = ThreadPoolExecutor(1, "sandbox")
        self._child: Child[SandboxReply, SandboxCall] | None = None
        self._used = 0.0  # when its last job ended

    async def run(self, function: Callable[[], T]) -> T:
        """Run a function that uses `call` on this sandbox's own thread, so that its waiting takes no one else's."""
        asked = time.monotonic()

        def in_turn() -> T:
            if time.monotonic() - asked > self._max_wait:
                detail = f"This key's adapters' templates and tokenizers were busy for {self._max_wait:g} s"
                raise Problem("queue_timeout", f"{detail} (--max-queue-wait). Try again shortly.")
            return function()

        return await asyncio.get_running_loop().run_in_executor(self._thread, in_turn)

    def call(self, limits: Limits, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a module's annotated function in the process. It may raise Problem or ValueError. This blocks."""
        name = f"{function.__module__}:{function.__name__}"
        call = SandboxCall(name, encode(arguments), limits.seconds, limits.memory)
        with self.lock:
            child = self._child or self._start()
            child.send(call)
            try:
                reply = child.receive()
            except EOFError:
                self._stop(child)
                if -child.process.returncode in (OVERRUN, NO_MEMORY):
                    raise limits.exceeded() from None
                detail = f"The process that runs adapters' {limits.program}s stopped. It is started again"
                raise Problem(f"{limits.program}_process_failed", f"{detail}: repeat the request.") from None
            self._used = time.monotonic()
            if psutil.Process(child.process.pid).memory_info().rss > LARGEST:
                self._stop(child)
        if reply.failure:
            raise Problem(reply.failure.code, reply.failure.detail)
        if reply.invalid is not None:
            raise ValueError(reply.invalid)
        result: T = decode(reply.result, types_of(function)[1])
        return result

    def _start(self) -> Child[SandboxReply, SandboxCall]:
        self._child = Child(COMMAND, None, SandboxReply, environment=ENVIRONMENT)
        threading.Thread(target=self._stop_when_idle, args=[self._child], name="sandbox", daemon=True).start()
        return self._child

    def _stop(self, child: Child[SandboxReply, SandboxCall]) -> None:
        self._child = None
        child.close()

    def _stop_when_idle(self, child: Child[SandboxReply, SandboxCall]) -> None:
        while self._child is child:
            time.sleep(IDLE_SECONDS / 10)
            with self.lock:
                if self._child is child and time.monotonic() - self._used > IDLE_SECONDS:
                    self._stop(child)
