"""A worker's loop. It loads and runs what it is told to, and decides nothing."""

import gc
from typing import NoReturn

import torch
from torch import Tensor

from loramux.app.common.child_process import Parent
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.orders import Execute, LoadModel, Order, WorkerReply
from loramux.app.engine.distributed.tensor_parallel import TensorParallelRunner
from loramux.app.engine.span import Span
from loramux.lora.memory.adapter_cache import LoadAdapter

POLL = 0.001  # seconds between looks at the adapters' copies, while there are some and no orders


def follow(driver: Parent[Order, WorkerReply], host: Tensor) -> NoReturn:
    order = driver.receive()
    while True:
        assert isinstance(order, LoadModel)
        runner = make_runner(order.settings, host)
        gc.freeze()
        order = _serve(runner, driver)


@torch.inference_mode()
def _serve(runner: TensorParallelRunner, driver: Parent[Order, WorkerReply]) -> LoadModel:
    pool = runner.pool
    while True:
        pool.advance()
        try:
            order = driver.receive(timeout=POLL if pool.copying else None)
        except TimeoutError:
            continue
        match order:
            case Execute(spans):
                _run(runner, spans)
            case LoadModel():
                return order
            case _:
                pool.apply([order])
                if isinstance(order, LoadAdapter):
                    pool.cutter.submit(driver.send, None)


def _run(runner: TensorParallelRunner, spans: list[Span]) -> None:
    done = torch.get_device_module(runner.device).Event()
    runner.pool.acquire({span.adapter for span in spans if span.adapter is not None}, done)
    runner.run(spans)
    done.record()
