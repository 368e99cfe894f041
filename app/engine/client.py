"""The API process's end of the engine: it starts that process, sends commands and hands out what comes back."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from loramux.app.common.child_process import Child, python_module
from loramux.app.common.errors import Problem
from loramux.app.common.messages import (
    Cancel,
    Command,
    Drop,
    EngineOutputs,
    EngineRequest,
    EngineSettings,
    Event,
    Failure,
    FinishDora,
    HostAdapter,
    Load,
    Output,
    Pause,
    Pin,
    Pixels,
    Ready,
    ResetPrefixCache,
    Sleep,
    Unpin,
    Wake,
)
from loramux.app.common.threads import waiting_asleep

ENGINE_COMMAND = python_module("loramux.app.engine")

Listener = Callable[[Output], None]
Call = Pin | Pause | ResetPrefixCache | Sleep | Wake  # the commands that have one answer


class EngineClient:
    """The API's handle on the engine process.

    A listener gets exactly one Output with a `finish` for each id of its command, even if the engine dies.
    """

    def __init__(self, settings: EngineSettings, arena_fd: int, command: tuple[str, ...] = ENGINE_COMMAND) -> None:
        """Start the engine process. It needs no event loop, so it can come before the slow imports."""
        self.on_device: set[str] = set()
        self.on_residency: Callable[[], None] | None = None
        self.load = Load()
        self.settings = settings  # once it is ready, those that it runs with
        self.most_pages = 0  # of the KV cache; known once it is ready
        self.loads = self.evictions = 0  # of adapters on the device
        self.failure: Failure | None = None
        self.ids = itertools.count(1)

        self._listeners: dict[int, Listener] = {}
        self._ready: Ready | None = None
        self._ready_or_failed = asyncio.Event()
        self._heard = 0.0
        environment = waiting_asleep() if settings.device == "cpu" else {}
        self._engine: Child[Event, Command] = Child(
            command, (settings, arena_fd), Event, descriptors=[arena_fd], environment=environment
        )
        self.pid = self._engine.process.pid

    @property
    def pages(self) -> int:
        """Those that sequences can have now."""
        return self.most_pages - self.load.lent_pages

    async def run(self, timeout: float) -> Failure:  # noqa: ASYNC109
        """Deliver the engine's events until it fails, or has been silent for `timeout` seconds."""
        listening = asyncio.create_task(self._engine.listen(self._handle))
        try:
            while self.failure is None:
                await asyncio.sleep(0.1)
                status = self._engine.process.poll()
                if not listening.done() and self._engine.wait(0):
                    continue  # it is not silent, and its last words say more than its status
                if status is not None:
                    self._died(describe_exit("The engine", status))
                elif self._ready and time.monotonic() - self._heard > timeout:
                    self._died(f"The engine has not finished a step in {timeout:g} s (--engine-timeout).")
            return self.failure
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def ready(self) -> Ready:
        await self._ready_or_failed.wait()
        if self.failure:
            raise as_problem(self.failure)
        assert self._ready
        return self._ready

    def submit(self, command: EngineRequest | FinishDora | Call, listener: Listener) -> None:
        for id in command.ids if isinstance(command, EngineRequest) else [command.id]:
            if self.failure:
                listener(Output(id, finish="error", failure=self.failure))
            else:
                self._listeners[id] = listener
        self.send(command)

    def cancel(self, id: int) -> None:
        if id in self._listeners:
            self.send(Cancel(id))

    async def pin(self, adapter: HostAdapter) -> None:
        await self.ready()
        await self.call(Pin(next(self.ids), adapter))

    async def finish_dora(self, offset: int) -> bool:
        """Returns whether the engine had its weights to do it with."""
        await self.ready()
        return (await self.call(FinishDora(next(self.ids), offset))).finish == "stop"

    async def call(self, command: FinishDora | Call) -> Output:
        """Returns once the engine has carried it out."""
        answers: asyncio.Queue[Output] = asyncio.Queue()
        self.submit(command, answers.put_nowait)
        if failure := (answer := await answers.get()).failure:
            raise as_problem(failure)
        return answer

    def unpin(self, key: str) -> None:
        self.send(Unpin(key))

    def drop(self, key: str) -> None:
        self.send(Drop(key))

    def stop(self, failure: Failure) -> None:
        """End the engine, and every open sequence with `failure`."""
        if self.failure:
            return
        self.failure = failure
        self._engine.process.kill()  # it keeps nothing that could be lost
        self._ready_or_failed.set()
        listeners, self._listeners = self._listeners, {}
        for id, listener in listeners.items():
            listener(Output(id, finish="error", failure=failure))

    def close(self) -> None:
        self._engine.close()

    def _died(self, cause: str) -> None:
        self.stop(Failure("engine_failed", cause))

    def send(self, command: Command) -> None:
        if self._ready is None or self.failure:
            return  # no listener waits, and the engine holds nothing
        if isinstance(command, Pixels):
            self._engine.send(Pixels(command.digest, memoryview(b"")), tail=command.values)
        else:
            self._engine.send(command)

    def _handle(self, event: Event) -> None:
        if self.failure:
            return
        self._heard = time.monotonic()
        if isinstance(event, EngineOutputs):
            self._deliver(event)
        elif isinstance(event, Ready):
            self._ready, self.most_pages = event, event.pages
            self.settings = replace(self.settings, **event.scaled)
            self._ready_or_failed.set()
        else:
            self._died(event.detail)

    def _deliver(self, report: EngineOutputs) -> None:
        self.load = report.load
        if report.loaded or report.evicted:
            self.loads += len(report.loaded)
            self.evictions += len(report.evicted)
            self.on_device.difference_update(report.evicted)
            self.on_device.update(report.loaded)
            if self.on_residency:
                self.on_residency()
        # Newest first, so that a first token is not written after those of all the running streams.
        for output in sorted(report.outputs, key=attrgetter("id"), reverse=True):
            listener = self._listeners.pop(output.id, None) if output.finish else self._listeners.get(output.id)
            if listener:
                listener(output)


def as_problem(failure: Failure) -> Problem:
    return Problem(failure.code, failure.detail)


def describe_exit(who: str, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"{who} was killed. If the machine ran out of memory, lower --kv-memory or --host-adapter-memory."
    how = f"on signal {-status}" if status < 0 else f"with status {status}"
    return f"{who} exited {how}. See the server's log for the cause."
