"""Runs the kernels' checks in a few processes, and replaces one that crashes, hangs or spoils its CUDA context."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count

from loramux.app.common.child_process import Child, python_module
from loramux.app.common.free_memory import free_memory
from loramux.app.doctor.report import KERNELS, Diagnosis, Health
from loramux.app.doctor.worker import CheckResult, CheckSelection
from loramux.kernels.host import processors

COMMAND = python_module("loramux.app.doctor.worker")
MOST_WORKERS = 4  # each takes a CUDA context
WORKER_BYTES = 3 << 30
START_SECONDS, CHECK_SECONDS, FLASHINFER_SECONDS = 300, 120, 1800
LAST_LINES = 15  # of what a process wrote before it was lost


class WorkerLost(Exception):
    """The message says how, with the last that the process wrote."""


class CheckProcess:
    """One worker, whose output goes to a file."""

    def __init__(self, selection: CheckSelection, cleanup: ExitStack) -> None:
        self._log = cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        environment = {"TRITON_INTERPRET": str(int(selection.interpret)), "OMP_NUM_THREADS": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if selection.interpret else {}
        self._child: Child[list[str] | CheckResult, str] = Child(
            COMMAND, selection, list[str] | CheckResult, environment=environment, stderr=self._log.fileno()
        )
        cleanup.callback(self._close)

    def names(self) -> list[str]:
        if isinstance(answer := self._receive(START_SECONDS), CheckResult):
            raise WorkerLost(answer.fault)
        return answer

    def run(self, name: str) -> CheckResult:
        self._log.seek(0)  # the worker shares this position
        self._log.truncate()
        self._child.send(name)
        try:
            answer = self._receive(FLASHINFER_SECONDS if name.startswith("FlashInfer") else CHECK_SECONDS)
        except WorkerLost as error:
            return CheckResult(str(error), usable=False)
        assert isinstance(answer, CheckResult)
        return answer

    def _receive(self, seconds: float) -> list[str] | CheckResult:
        try:
            return self._child.receive(seconds)
        except TimeoutError:
            how = f"It did not end in {seconds:g} s."
        except EOFError:
            status = self._child.process.wait()
            how = f"The process crashed: {signal.strsignal(-status) if status < 0 else f'status {status}'}."
        self._log.seek(0)
        written = self._log.read().decode(errors="replace").strip().splitlines()
        raise WorkerLost("\n".join([how, *written[-LAST_LINES:]]))

    def _close(self) -> None:
        if self._child.process.returncode is None:  # with any compilers that it started
            with suppress(ProcessLookupError):
                os.killpg(self._child.process.pid, signal.SIGKILL)
        self._child.close()


class KernelChecks:
    """One run. Every worker lists the same checks, so they share only the number of the next."""

    def __init__(self, selection: CheckSelection, advance: Callable[[int, int], None]) -> None:
        """`advance` is told how many checks have ended, and how many there are."""
        self._selection, self._advance = selection, advance
        self._turns = count()
        self._names: list[str] | None = None
        self._found: dict[int, Diagnosis] = {}
        self._start_fault = ""

    def run(self) -> list[Diagnosis]:
        workers = max(min(MOST_WORKERS, processors(), free_memory() // WORKER_BYTES), 1)
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]  # Ctrl-C waits for none
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        found = [self._found[turn] for turn in sorted(self._found)]
        if self._names == []:
            wanted = " or ".join(map(repr, self._selection.only))
            return [Diagnosis(KERNELS, "--only", "failed", f"No check has {wanted} in its name.")]
        if self._names is None or len(found) < len(self._names):
            detail = f"{'The other' if found else 'The'} checks could not start. {self._start_fault}"
            found.append(Diagnosis(KERNELS, "start", "failed", detail))
        return found

    def _work(self) -> None:
        try:
            while self._names is None or len(self._found) < len(self._names):
                with ExitStack() as cleanup:
                    if self._take_turns(CheckProcess(self._selection, cleanup)):
                        return
        except (WorkerLost, OSError) as error:
            self._start_fault = str(error)

    def _take_turns(self, worker: CheckProcess) -> bool:
        """Returns whether no check is left. Otherwise the worker must be replaced."""
        self._names = names = worker.names()
        while (turn := next(self._turns)) < len(names):
            started = time.perf_counter()
            result = worker.run(names[turn])
            seconds = round(time.perf_counter() - started, 2)
            status: Health = "ok" if result.fault is None else "failed"
            self._found[turn] = Diagnosis(KERNELS, names[turn], status, result.fault or "", seconds)
            self._advance(len(self._found), len(names))
            if not result.usable:
                return False
        return True
