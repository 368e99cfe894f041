"""The engine as a process: start-up, then commands from one socket and reports to another."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec
import structlog
import torch
import zmq

from loramux.app.common.messages import Command, EngineSettings, Event, Pixels
from loramux.app.engine.core import EngineCore
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.tensor_parallel import join_ranks
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.host_memory import open_host, page_lock

log = structlog.get_logger()
HEARTBEAT = 0.5  # seconds between reports while nothing happens
COMMANDS_A_TURN = 512  # handled before the next step is planned, so that a flood cannot stall the running ones


def start(settings: EngineSettings, arena_fd: int, workers: Workers | None) -> EngineCore:
    host = open_host(arena_fd)
    on_gpu = settings.device == "cuda"
    locking = ThreadPoolExecutor(1).submit(page_lock, host) if on_gpu and not workers else None
    if workers:
        join_ranks(settings, 0, workers.folder)
    engine = EngineCore(settings, host, runner=make_runner(settings, host, workers) if workers else None)
    if on_gpu:
        started = time.perf_counter()
        engine.executor.warm()
        log.info("sampler warmed", seconds=round(time.perf_counter() - started, 1))
    if locking:
        locking.result()
    gc.freeze()  # or each full collection would walk every object of torch and transformers, between two steps
    return engine


@torch.inference_mode()
def serve(engine: EngineCore, commands: "zmq.Socket[bytes]", send: Callable[[Event], None]) -> NoReturn:
    decode = msgspec.msgpack.Decoder(Command).decode

    def receive() -> None:
        for _ in range(COMMANDS_A_TURN):
            try:
                frame = commands.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            command = decode(frame)
            if isinstance(command, Pixels):
                command.values = commands.recv(copy=False).buffer
            engine.handle(command)

    send(engine.ready())
    load, sent = None, time.monotonic()
    while True:
        if not engine.busy:
            commands.poll(int(HEARTBEAT * 1000))
        receive()
        report = engine.step(meanwhile=receive)
        news = report.outputs or report.loaded or report.evicted or report.load != load
        if news or time.monotonic() - sent >= HEARTBEAT:
            send(report)
            load, sent = report.load, time.monotonic()
