"""python -m loramux.app.engine SETTINGS_JSON COMMANDS_ADDRESS EVENTS_ADDRESS ARENA_FD"""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import structlog
import zmq

from loramux.app.common.logs import configure_logging
from loramux.app.common.messages import EngineSettings, Failed
from loramux.app.common.parent import exit_with_parent
from loramux.app.server.launch import keep_torch_out

log = structlog.get_logger()


def connect(kind: int, address: str, context: "zmq.Context[zmq.Socket[bytes]]") -> "zmq.Socket[bytes]":
    socket = context.socket(kind)
    socket.hwm = 0
    socket.connect(address)
    return socket


def fail(events: "zmq.Socket[bytes]", detail: str) -> NoReturn:
    events.send(msgspec.msgpack.encode(Failed(detail.encode(errors="replace").decode())))
    events.context.destroy(linger=2000)
    os._exit(1)  # a normal exit would wait for threads, and for a device that may have hung


def main(settings_json: str, commands_address: str, events_address: str, arena_fd: str) -> None:
    started = time.perf_counter()
    exit_with_parent()
    configure_logging()
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    commands, events = connect(zmq.PULL, commands_address, context), connect(zmq.PUSH, events_address, context)
    encode = msgspec.msgpack.Encoder().encode
    explained: tuple[type[Exception], ...] = ()  # those whose message names the cause and the remedy
    workers = None
    try:
        # These take seconds, during which the parent may end, and they can fail.
        from loramux.app.engine.distributed.workers import Workers, check_ranks
        from loramux.base_model.config import ModelRejected
        from loramux.base_model.loader.hf_config import read_config

        explained = (ModelRejected,)
        settings = msgspec.json.decode(settings_json, type=EngineSettings)
        keep_torch_out()  # transformers is needed only for the config, and with torch it imports much else
        check_ranks(settings, read_config(Path(settings.model_folder)))
        if settings.tensor_parallel > 1:
            alarm = connect(zmq.PUSH, events_address, zmq.Context())  # for their watcher: a socket serves one thread
            workers = Workers(settings, int(arena_fd), partial(fail, alarm))
            log.info("ranks started", pids=[each.pid for each in workers.processes])
        del sys.modules["torch"]
        from loramux.app.engine import process
        from loramux.app.engine.runner.host_memory import PageLockFailed

        explained = ModelRejected, PageLockFailed
        log.info("engine imported", seconds=round(time.perf_counter() - started, 1))
        engine = process.start(settings, int(arena_fd), workers)
        log.info("engine ready", seconds=round(time.perf_counter() - started, 1))
        process.serve(engine, commands, lambda event: events.send(encode(event)))
    except explained as error:
        detail = str(error)
    except BaseException as error:
        if workers:
            workers.await_loss()
        sys.excepthook(type(error), error, error.__traceback__)
        detail = f"The engine crashed with {type(error).__name__}: {error}. The server's log has the traceback."
    fail(events, detail)


if __name__ == "__main__":
    main(*sys.argv[1:])
