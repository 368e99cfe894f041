"""The engine process's start-up and its loop: take the API's commands, run a step, send its outputs."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import structlog
import torch

from loramux.app.common.child_process import Parent
from loramux.app.common.messages import Command, EngineSettings, Event
from loramux.app.engine.core import EngineCore
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.tensor_parallel import join_ranks
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.host_memory import open_host, page_lock
from loramux.base_model.config import ModelRejected

log = structlog.get_logger()
HEARTBEAT = 0.5  # seconds between reports while nothing happens
COMMANDS_A_TURN = 512  # handled before the next step is planned, so that a flood cannot stall the running ones


def start(settings: EngineSettings, arena_fd: int, workers: Workers | None) -> EngineCore:
    host = open_host(arena_fd)
    on_gpu = settings.device == "cuda"
    locking = ThreadPoolExecutor(1).submit(page_lock, host) if on_gpu and not workers else None
    if workers:
        join_ranks(settings, 0, workers.folder)
    try:
        runner = make_runner(settings, host, workers) if workers else None
        engine = EngineCore(settings, host, runner=runner, warm=on_gpu)
    except torch.OutOfMemoryError as error:
        log.error("out of memory", detail=str(error))
        raise ModelRejected(
            "The GPU has too little free memory for the weights and steps. Stop its other processes, use --quantize "
            "or --tensor-parallel, or lower --max-step-tokens and --max-running."
        ) from error
    engine.runner.memory.cap()
    if locking:
        locking.result()
    gc.freeze()  # or each full collection would walk every object of torch and transformers, between two steps
    return engine


@torch.inference_mode()
def serve(engine: EngineCore, api: Parent[Command, Event]) -> NoReturn:
    def receive() -> None:
        for command in api.arrived(COMMANDS_A_TURN):
            engine.handle(command)

    api.send(engine.ready())
    load, sent = None, time.monotonic()
    while True:
        if not engine.busy:
            api.wait(HEARTBEAT)
        receive()
        report = engine.step(meanwhile=receive)
        news = report.outputs or report.loaded or report.evicted or report.load != load
        if news or time.monotonic() - sent >= HEARTBEAT:
            api.send(report)
            load, sent = report.load, time.monotonic()
