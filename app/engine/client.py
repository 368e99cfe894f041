"""The API process's end of the engine: it starts that process, sends commands and hands out what comes back."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from operator import attrgetter

import msgspec
import zmq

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
    HostAdapter,
    Load,
    Output,
    Pin,
    Pixels,
    Ready,
    Unpin,
)

ENGINE_COMMAND = (sys.executable, "-P", "-m", "loramux.app.engine")  # -P: no imports from the working directory
EVENTS_A_TURN = 64  # read before the event loop's other work gets a turn

Listener = Callable[[Output], None]


class EngineClient:
    """A listener gets exactly one Output with a `finish` for each id of its command, even if the engine dies."""

    def __init__(self, settings: EngineSettings, arena_fd: int, command: tuple[str, ...] = ENGINE_COMMAND) -> None:
        """Start the engine process. It needs no event loop, so it can come before the slow imports."""
        self.on_device: set[str] = set()
        self.on_residency: Callable[[], None] | None = None
        self.load = Load()
        self.pages = 0  # of the KV cache; known once it is ready
        self.loads = self.evictions = 0  # of adapters on the device
        self.failure: Failure | None = None
        self.ids = itertools.count(1)

        self._listeners: dict[int, Listener] = {}
        self._ready: Ready | None = None
        self._settled = asyncio.Event()  # ready or failed
        self._heard = 0.0
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode: Callable[[bytes], Event] = msgspec.msgpack.Decoder(Event).decode

        self._folder = tempfile.TemporaryDirectory(prefix="loramux-")  # only this user can reach the sockets in it
        addresses = [f"ipc://{self._folder.name}/{name}" for name in ("commands", "events")]
        if 0 < zmq.IPC_PATH_MAX_LEN < len(os.fsencode(f"{self._folder.name}/commands")):
            self._folder.cleanup()
            sys.exit(f"Error: {tempfile.gettempdir()} is too long a path for a socket. Set TMPDIR to a shorter one.")
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._commands = self._context.socket(zmq.PUSH)
        self._events = self._context.socket(zmq.PULL)
        self._commands.sndtimeo = 1000  # without a high-water mark, a send only blocks when the engine is gone
        for socket, address in zip((self._commands, self._events), addresses, strict=True):
            socket.hwm = 0
            socket.bind(address)
        self._process = subprocess.Popen(
            [*command, msgspec.json.encode(settings).decode(), *addresses, str(arena_fd)],
            stdin=subprocess.PIPE,  # closes when this process ends, however it does, and the engine follows
            pass_fds=[arena_fd],
            start_new_session=True,  # Ctrl-C reaches only this process, which lets running requests finish
        )
        self.pid = self._process.pid

    async def run(self, timeout: float) -> Failure:  # noqa: ASYNC109
        """Deliver the engine's events until it fails, or has been silent for `timeout` seconds."""
        loop = asyncio.get_running_loop()
        descriptor = self._events.fileno()
        loop.add_reader(descriptor, self._read_events)
        try:
            while self.failure is None:
                await asyncio.sleep(0.1)
                status = self._process.poll()
                if status is not None:
                    self._events.poll(100)  # its last words say more than its status
                self._read_events()
                if status is not None:
                    self._died(describe_exit("The engine", status))
                elif self._ready and time.monotonic() - self._heard > timeout:
                    self._died(f"The engine has not finished a step in {timeout:g} s (--engine-timeout).")
            return self.failure
        finally:
            loop.remove_reader(descriptor)

    async def ready(self) -> Ready:
        await self._settled.wait()
        if self.failure:
            raise as_problem(self.failure)
        assert self._ready
        return self._ready

    def submit(self, command: EngineRequest | Pin, listener: Listener) -> None:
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
        answers: asyncio.Queue[Output] = asyncio.Queue()
        self.submit(Pin(next(self.ids), adapter), answers.put_nowait)
        if failure := (await answers.get()).failure:
            raise as_problem(failure)

    def unpin(self, key: str) -> None:
        self.send(Unpin(key))

    def drop(self, key: str) -> None:
        self.send(Drop(key))

    def stop(self, failure: Failure) -> None:
        """End the engine, and every open sequence with `failure`."""
        if self.failure:
            return
        self.failure = failure
        self._process.kill()  # it keeps nothing that could be lost
        self._settled.set()
        listeners, self._listeners = self._listeners, {}
        for id, listener in listeners.items():
            listener(Output(id, finish="error", failure=failure))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._context.destroy(linger=0)
        self._folder.cleanup()

    def _died(self, cause: str) -> None:
        self.stop(Failure("engine_failed", cause))

    def send(self, command: Command) -> None:
        if self._ready is None or self.failure:
            return  # no listener waits, and the engine holds nothing
        try:
            if isinstance(command, Pixels):
                self._commands.send(self._encode(Pixels(command.digest, memoryview(b""))), zmq.SNDMORE)
                self._commands.send(command.values, copy=False)
            else:
                self._commands.send(self._encode(command))
        except zmq.Again:
            self._died("The engine closed its connection. See the server's log for the cause.")

    def _read_events(self) -> None:
        # ZeroMQ's descriptor signals only that something changed, so read until the socket is empty.
        for _ in range(EVENTS_A_TURN):
            if self.failure or not int(self._events.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value:
                return
            event = self._decode(self._events.recv())
            self._heard = time.monotonic()
            if isinstance(event, EngineOutputs):
                self._deliver(event)
            elif isinstance(event, Ready):
                self._commands.poll(5000, zmq.POLLOUT)
                self._folder.cleanup()  # both sockets are connected: leave no files, even if killed
                self._ready, self.pages = event, event.pages
                self._settled.set()
            else:
                self._died(event.detail)
        asyncio.get_running_loop().call_soon(self._read_events)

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
