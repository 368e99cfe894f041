"""python -m loramux.app.engine.distributed RANK FOLDER CONNECTION_FD ARENA_FD"""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import structlog

from loramux.app.common.logs import configure_logging
from loramux.app.common.startup import keep_torch_out
from loramux.app.engine.distributed.workers import GRACE
from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.hf_config import read_config


def listen(driver: Connection, orders: SimpleQueue[Any], folder: str) -> None:
    """On a thread of its own, so that the driver's end is seen even from inside a collective."""
    with suppress(EOFError, OSError):
        while True:
            orders.put(driver.recv())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(rank: str, folder: str, connection_fd: str, arena_fd: str) -> None:
    driver = Connection(int(connection_fd))
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=listen, args=(driver, orders, folder), daemon=True).start()
    configure_logging()
    structlog.contextvars.bind_contextvars(rank=int(rank))
    try:
        settings = orders.get()
        keep_torch_out()  # as in the driver
        read_config(Path(settings.model_folder))
        del sys.modules["torch"]
        from loramux.app.engine.distributed.tensor_parallel import join_ranks
        from loramux.app.engine.distributed.worker_loop import follow
        from loramux.app.engine.runner.host_memory import open_host

        join_ranks(settings, int(rank), folder)
        follow(orders, open_host(int(arena_fd)), lambda: driver.send(None))
    except ModelRejected as error:
        detail = str(error)
    except BaseException as error:
        time.sleep(GRACE / 2)
        sys.excepthook(type(error), error, error.__traceback__)
        detail = f"It crashed with {type(error).__name__}: {error}. The server's log has the traceback."
    with suppress(OSError):
        driver.send(detail)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
