"""The log's format. Every process of a server writes to the same stderr."""

import logging
import os
import sys

import structlog
from structlog.typing import Processor

from loramux.app.common.log_relay import relay

# How the processes that a server starts learn them.
FORMAT = "LORAMUX_LOG_FORMAT"
COLORS = "LORAMUX_LOG_COLORS"


def start_log(format: str) -> None:
    """In a server's first process, before it starts any other."""
    os.environ.update({FORMAT: format, COLORS: "1" if sys.stderr.isatty() else ""})
    relay.start()
    configure_logging()


def configure_logging() -> None:
    """Tracebacks are plain: structlog's richer ones print local variables, which hold keys and prompts."""
    shared: list[Processor] = [structlog.contextvars.merge_contextvars, structlog.processors.add_log_level]
    if os.environ.get(FORMAT) == "json":
        shared += [structlog.processors.TimeStamper("iso"), structlog.processors.format_exc_info]
        render: Processor = structlog.processors.JSONRenderer()
    else:
        shared.append(structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False))
        render = structlog.dev.ConsoleRenderer(
            colors=bool(os.environ.get(COLORS)), sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[*shared, render],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),  # one write a line, so that processes do not mix
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=shared))
    logging.basicConfig(level=logging.WARNING, handlers=[libraries])
    logging.captureWarnings(True)
