"""A worker's loop. It loads and runs what it is told to, and decides nothing."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
from torch import Tensor

from loramux.app.common.child_process import Parent
from loramux.app.common.messages import ForgetPixels, Pixels, Sleep, Wake
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.orders import (
    AwaitCopies,
    CopyPages,
    Encode,
    Execute,
    LoadModel,
    MeasureRows,
    Order,
    WorkerReply,
)
from loramux.app.engine.distributed.tensor_parallel import TensorParallelRunner
from loramux.app.engine.runner.device_memory import MemoryUnavailable
from loramux.lora.memory.adapter_cache import LoadAdapter

POLL = 0.001  # seconds between looks at the copies of adapters and pages, while there are some and no orders


def follow(driver: Parent[Order, WorkerReply], host: Tensor) -> NoReturn:
    order = driver.receive()
    while True:
        assert isinstance(order, LoadModel)
        runner = make_runner(order.settings, host)
        runner.settle(runner.multimodal.warm if runner.multimodal and runner.device.type == "cuda" else None)
        runner.memory.cap()
        gc.freeze()
        order = _serve(runner, driver, host)


@torch.inference_mode()
def _serve(runner: TensorParallelRunner, driver: Parent[Order, WorkerReply], host: Tensor) -> LoadModel:
    pool, norms = runner.pool, runner.row_norms(host)
    while True:
        pool.advance()
        if copier := runner.copier:
            copier.progress()
        try:
            order = driver.receive(timeout=POLL if pool.copying or (copier and copier.busy) else None)
        except TimeoutError:
            continue
        match order:
            case Execute(spans):
                with _reading(runner, (span.adapter for span in spans)):
                    runner.run(spans)
            case Encode(work):
                with _reading(runner, (key.adapter for key in (*work.whole, work.piece) if key)):
                    runner.encode(work)
            case Pixels() | ForgetPixels():
                runner.handle_pixels(order)
            case MeasureRows(offset, indices):
                norms.measure(offset, indices)
            case Sleep() | Wake():
                with suppress(MemoryUnavailable):  # the driver knows, and tells the caller
                    runner.move_memory(order)
            case CopyPages(copies):
                assert copier
                copier.submit(copies)
            case AwaitCopies(ticket):
                assert copier
                copier.hold_steps(ticket)
            case LoadModel():
                return order
            case _:
                pool.apply([order])
                if isinstance(order, LoadAdapter):
                    pool.cutter.submit(driver.send, None)


@contextmanager
def _reading(runner: TensorParallelRunner, adapters: Iterable[str | None]) -> Iterator[None]:
    done = torch.get_device_module(runner.device).Event()
    runner.pool.acquire({key for key in adapters if key is not None}, done)
    yield
    done.record()
