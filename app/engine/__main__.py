"""The engine process's entry point. It reports why it cannot start or go on, and exits."""

import sys
import time
from typing import NoReturn

import structlog

from loramux.app.common.child_process import Parent
from loramux.app.common.first_config import read_first_config
from loramux.app.common.logs import configure_logging
from loramux.app.common.messages import Command, EngineSettings, Event, Failed
from loramux.app.common.startup import gc_paused
from loramux.app.engine.distributed.workers import Workers, check_ranks
from loramux.base_model.config import ModelRejected

log = structlog.get_logger()


def main() -> NoReturn:
    started = time.perf_counter()
    api: Parent[Command, Event] = Parent(tuple[EngineSettings, int], Command)
    settings, arena_fd = api.arguments
    configure_logging()

    def fail(detail: str) -> NoReturn:
        api.exit(Failed(detail.encode(errors="replace").decode()))

    explained: tuple[type[Exception], ...] = (ModelRejected,)  # those whose message names the cause and the remedy
    workers = None
    try:
        with gc_paused():  # these imports take seconds, during which the parent may end, and they can fail
            check_ranks(settings, read_first_config(settings, settings.takes_images))
            if settings.tensor_parallel > 1:
                workers = Workers(settings, arena_fd, fail)
                log.info("ranks started", pids=[each.process.pid for each in workers.children])
            from loramux.app.engine import process
            from loramux.app.engine.runner.host_memory import PageLockFailed

        explained = ModelRejected, PageLockFailed
        log.info("engine imported", seconds=round(time.perf_counter() - started, 1))
        engine = process.start(settings, arena_fd, workers)
        log.info("engine ready", seconds=round(time.perf_counter() - started, 1), sharers=settings.sharers)
        process.serve(engine, api)
    except explained as error:
        detail = str(error)
    except BaseException as error:
        if workers:
            workers.await_loss()
        sys.excepthook(type(error), error, error.__traceback__)
        detail = f"The engine crashed with {type(error).__name__}: {error}. The server's log has the traceback."
    fail(detail)


if __name__ == "__main__":
    main()
