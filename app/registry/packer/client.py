"""The API process's side of the packer. Importing this does not import torch."""

import asyncio
import itertools
from functools import cached_property
from pathlib import Path

from loramux.app.common.child_process import Child, python_module
from loramux.app.common.errors import Problem
from loramux.app.common.messages import EngineSettings, Failure
from loramux.app.registry.packer.protocol import (
    Discard,
    Inspect,
    Job,
    JobResult,
    Measure,
    Pack,
    Result,
    SampleBase,
    Summary,
    WeightedFolder,
)
from loramux.app.registry.store.base_samples import Samples

COMMAND = python_module("loramux.app.registry.packer")
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
STOPPED = Failure(
    "packer_stopped",
    "The process that reads adapters stopped, perhaps for lack of memory. It is started again: repeat the request.",
)


class PackerProcess(Child[JobResult, Job]):
    """One life of the packer's process, and the jobs that it has not answered."""

    def __init__(self, settings: EngineSettings, base_name: str, arena_fd: int) -> None:
        arguments = settings, base_name, arena_fd
        super().__init__(COMMAND, arguments, JobResult, descriptors=[arena_fd], environment=ENVIRONMENT)
        self._waiting: dict[int, asyncio.Future[JobResult]] = {}

    @cached_property
    def reading(self) -> asyncio.Task[None]:
        """It begins when it is first asked for, so the process can start before the event loop."""
        return asyncio.create_task(self._read())

    def submit(self, job: Job) -> asyncio.Future[JobResult]:
        self._waiting[job.id] = reply = asyncio.get_running_loop().create_future()
        self.send(job)
        return reply

    async def _read(self) -> None:
        await self.listen(lambda reply: self._waiting.pop(reply.id).set_result(reply))
        await asyncio.to_thread(self.close)  # so nothing still writes to the arena when its jobs fail
        for id, waiter in self._waiting.items():
            waiter.set_result(JobResult(id, failure=STOPPED))


class Packer:
    """The API's handle on the process that reads adapters and packs them into the host arena.

    Jobs run side by side. One part of weight 1 is a plain adapter; any other list of parts is a weighted mix.
    """

    def __init__(self, settings: EngineSettings, base_name: str, arena_fd: int) -> None:
        self._arguments = settings, base_name, arena_fd
        self._ids = itertools.count()
        self._worker: PackerProcess | None = None
        self._closed = False

    def spawn(self) -> None:
        """Start the worker ahead of `start`. This needs no event loop."""
        self._worker = PackerProcess(*self._arguments)

    async def start(self) -> None:
        """Returns while the worker still loads. Jobs wait for it."""
        self._running()

    async def close(self) -> None:
        self._closed = True
        if self._worker:
            self._worker.process.kill()
            await self._worker.reading

    async def sample_base(self, folder: Path) -> Samples:
        samples = await self._run(SampleBase(next(self._ids), folder))
        assert isinstance(samples, Samples)
        return samples

    async def inspect(self, folder: Path, keep: bool = False) -> Summary:
        """With `keep`, a pack of the folder skips reading and checking it again. It must not change until `forget`."""
        summary = await self._run(Inspect(next(self._ids), folder, keep))
        assert isinstance(summary, Summary)
        return summary

    def forget(self, folder: Path) -> None:
        if self._worker and not self._worker.reading.done():  # a new worker has kept nothing
            self._worker.submit(Discard(next(self._ids), folder))

    async def measure(self, parts: list[WeightedFolder]) -> int:
        size = await self._run(Measure(next(self._ids), parts))
        assert isinstance(size, int)
        return size

    async def pack(self, parts: list[WeightedFolder], offset: int, size: int, resident_norms: bool = False) -> bool:
        """As `Pack`. Even if cancelled, this ends only once the worker has stopped writing to the extent."""
        return bool(await self._run(Pack(next(self._ids), parts, offset, size, resident_norms)))

    def _running(self) -> PackerProcess:
        if self._closed:
            raise Problem("not_ready", "The server is shutting down. Send the request to another replica.")
        while self._worker is None or self._worker.reading.done():  # which also begins to read a new one
            self._worker = PackerProcess(*self._arguments)
        return self._worker

    async def _run(self, job: Job) -> Result:
        waiter = self._running().submit(job)
        try:
            reply = await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if isinstance(job, Pack):
                await asyncio.shield(waiter)
            raise
        if reply.failure:
            raise Problem(reply.failure.code, reply.failure.detail)
        return reply.result
