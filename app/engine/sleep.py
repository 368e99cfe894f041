"""Sleep and wake in the engine: the device's memory goes to a trainer, and comes back to the same addresses."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import structlog
from msgspec.structs import replace

from loramux.app.common.messages import Failure, MemoryPart, Output, Sleep, Wake
from loramux.app.engine.runner.device_memory import MemoryUnavailable
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.scheduler.scheduler import Scheduler

log = structlog.get_logger()
POLL = 0.01  # seconds that each turn of the engine's loop leaves to the thread


class Sleeper:
    """Carries out one `Sleep` or `Wake` at a time. The memory moves on a thread, so the engine never falls silent."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._released: set[MemoryPart] = set()
        self._command: Sleep | Wake | None = None
        self._moving: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "sleep")

    @property
    def busy(self) -> bool:
        return self._command is not None

    def begin(self, command: Sleep | Wake) -> None:
        """Only while no step is in flight. One more must be executed before `advance`: it has only evictions."""
        self._command = command
        if isinstance(command, Sleep) and not self._scheduler.asleep:
            self._scheduler.sleep(time.monotonic())

    def advance(self) -> list[Output]:
        """Returns the command's answer, once it is due."""
        if (command := self._command) is None:
            return []
        self._moving = self._moving or self._thread.submit(self._move, command)
        if not wait([self._moving], POLL).done:
            return []
        moved, self._moving, self._command = self._moving, None, None
        if self._scheduler.asleep and not self._released:
            self._scheduler.wake(time.monotonic())
        try:
            moved.result()
        except MemoryUnavailable as error:
            return [Output(command.id, finish="error", failure=Failure("memory_unavailable", str(error)))]
        return [Output(command.id, finish="stop")]

    def _move(self, command: Sleep | Wake) -> None:
        started, sleeping = time.perf_counter(), isinstance(command, Sleep)
        if parts := [part for part in command.parts if (part in self._released) != sleeping]:
            self._runner.move_memory(replace(command, parts=parts))
            self._released.symmetric_difference_update(parts)
            seconds = round(time.perf_counter() - started, 2)
            log.info("memory released" if sleeping else "memory restored", parts=parts, seconds=seconds)
