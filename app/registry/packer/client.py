"""The API process's side of the packer. Importing this does not import torch."""

import asyncio
import itertools
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

import msgspec

from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineSettings, Failure
from loramux.app.registry.packer.protocol import (
    LENGTH_BYTES,
    Forget,
    Inspect,
    Job,
    Measure,
    Pack,
    Part,
    Reply,
    Summary,
    frame,
)

STOPPED = Failure(
    "packer_stopped",
    "The process that reads adapters stopped, perhaps for lack of memory. It is started again: repeat the request.",
)


class _Worker:
    """One life of the worker process, and the jobs that it has not answered."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.waiting: dict[int, asyncio.Future[Reply]] = {}
        self.reading = asyncio.create_task(self._read())

    def send(self, job: Job) -> asyncio.Future[Reply]:
        assert self.process.stdin
        self.waiting[job.id] = reply = asyncio.get_running_loop().create_future()
        if not self.process.stdin.is_closing():  # if it is, the process is dying, and `_read` fails the job
            self.process.stdin.write(frame(job))
        return reply

    async def _read(self) -> None:
        replies = self.process.stdout
        assert replies
        with suppress(asyncio.IncompleteReadError):
            while True:
                length = int.from_bytes(await replies.readexactly(LENGTH_BYTES))
                reply = msgspec.msgpack.decode(await replies.readexactly(length), type=Reply)
                self.waiting.pop(reply.id).set_result(reply)
        await self.process.wait()  # so nothing still writes to the arena when its jobs fail
        for id, waiter in self.waiting.items():
            waiter.set_result(Reply(id, failure=STOPPED))


class Packer:
    """Jobs run side by side. One part of weight 1 is a plain adapter; any other list of parts is a weighted mix."""

    def __init__(self, settings: EngineSettings, base_name: str, arena_fd: int) -> None:
        self._arguments = (msgspec.json.encode(settings).decode(), base_name, str(arena_fd))
        self._arena_fd = arena_fd
        self._ids = itertools.count()
        self._starting = asyncio.Lock()
        self._worker: _Worker | None = None
        self._closed = False

    async def start(self) -> None:
        """Returns while the worker still loads. Jobs wait for it in its pipe."""
        await self._running()

    async def close(self) -> None:
        async with self._starting:
            self._closed = True
        if self._worker:
            with suppress(ProcessLookupError):
                self._worker.process.kill()
            await self._worker.reading

    async def inspect(self, folder: Path, keep: bool = False) -> Summary:
        """With `keep`, a pack of the folder skips reading and checking it again. It must not change until `forget`."""
        summary = await self._run(Inspect(next(self._ids), os.fsencode(folder), keep))
        assert isinstance(summary, Summary)
        return summary

    def forget(self, folder: Path) -> None:
        if self._worker and not self._worker.reading.done():  # a new worker has kept nothing
            self._worker.send(Forget(next(self._ids), os.fsencode(folder)))

    async def measure(self, parts: list[tuple[Path, float]]) -> int:
        size = await self._run(Measure(next(self._ids), _encode(parts)))
        assert isinstance(size, int)
        return size

    async def pack(self, parts: list[tuple[Path, float]], offset: int, size: int) -> None:
        """Even if cancelled, this ends only once the worker has stopped writing, so the extent can then be reused."""
        await self._run(Pack(next(self._ids), _encode(parts), offset, size))

    async def _running(self) -> _Worker:
        async with self._starting:
            if self._closed:
                raise Problem("not_ready", "The server is shutting down. Send the request to another replica.")
            if self._worker is None or self._worker.reading.done():
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "loramux.app.registry.packer", *self._arguments),
                    stdin=PIPE,  # closes when this process ends, however it does, and the worker follows
                    stdout=PIPE,
                    pass_fds=(self._arena_fd,),
                    start_new_session=True,  # Ctrl-C reaches only this process, which lets running requests finish
                    env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                )
                self._worker = _Worker(process)
            return self._worker

    async def _run(self, job: Job) -> Summary | int | None:
        waiter = (await self._running()).send(job)
        try:
            reply = await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if isinstance(job, Pack):
                await asyncio.shield(waiter)
            raise
        if reply.failure:
            raise Problem(reply.failure.code, reply.failure.detail)
        return reply.result


def _encode(parts: list[tuple[Path, float]]) -> list[Part]:
    return [(os.fsencode(folder), float(weight)) for folder, weight in parts]
