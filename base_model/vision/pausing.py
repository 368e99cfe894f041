"""Runs a function a piece at a time, though it is no generator and pauses deep inside another library's code."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Literal

Pause = Callable[[], None]


class _Abandoned(BaseException):
    """Unwinds a function whose next piece will never be asked for."""


def in_pieces(work: Callable[[Pause], None]) -> Iterator[Literal[True]]:
    """Yields whenever `work` calls its argument. It has a thread for its stack, which runs only while the caller waits.

    If the iterator is dropped, that call raises, so `work` must not touch anything that it shares as it unwinds.
    """
    news: SimpleQueue[bool | BaseException] = SimpleQueue()  # whether work is left, or why it failed
    wanted: SimpleQueue[bool] = SimpleQueue()

    def pause() -> None:
        news.put(True)
        if not wanted.get():
            raise _Abandoned

    def run() -> None:
        try:
            work(pause)
            news.put(False)
        except _Abandoned:
            pass
        except BaseException as error:
            news.put(error)

    Thread(target=run, name="tower", daemon=True).start()
    try:
        while outcome := news.get():
            if isinstance(outcome, BaseException):
                raise outcome
            yield True
            wanted.put(True)
    finally:
        wanted.put(False)
