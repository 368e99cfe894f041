"""A worker process's entry point. It joins the other ranks, and tells the driver why it cannot go on."""

import shutil
import sys
import time
from typing import NoReturn

import structlog

from loramux.app.common.child_process import Parent
from loramux.app.common.first_config import read_first_config
from loramux.app.common.logs import configure_logging
from loramux.app.common.startup import gc_paused
from loramux.app.engine.distributed.orders import Order, WorkerArguments, WorkerReply
from loramux.app.engine.distributed.workers import GRACE
from loramux.base_model.config import ModelRejected


def main() -> NoReturn:
    driver: Parent[Order, WorkerReply] = Parent(
        WorkerArguments, Order, before_exit=lambda given: shutil.rmtree(given.folder, ignore_errors=True)
    )
    settings, rank, folder, arena_fd = driver.arguments
    configure_logging()
    structlog.contextvars.bind_contextvars(rank=rank)
    try:
        with gc_paused():
            read_first_config(settings, settings.takes_images)
            from loramux.app.engine.distributed.tensor_parallel import join_ranks
            from loramux.app.engine.distributed.worker_loop import follow
            from loramux.app.engine.runner.host_memory import open_host

        join_ranks(settings, rank, folder)
        follow(driver, open_host(arena_fd))
    except ModelRejected as error:
        detail = str(error)
    except BaseException as error:
        time.sleep(GRACE / 2)
        sys.excepthook(type(error), error, error.__traceback__)
        detail = f"It crashed with {type(error).__name__}: {error}. The server's log has the traceback."
    driver.exit(detail.encode(errors="replace").decode())


if __name__ == "__main__":
    main()
