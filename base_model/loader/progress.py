"""Tells the log how far a slow load has come."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import structlog

SECONDS = 2.0  # between two lines

T = TypeVar("T")
log = structlog.get_logger()


def with_progress(items: Iterable[T], total: int) -> Iterator[T]:
    told = time.monotonic()
    for done, item in enumerate(items, 1):
        if time.monotonic() - told >= SECONDS:
            log.info("loading weights", percent=100 * done // total)
            told = time.monotonic()
        yield item
