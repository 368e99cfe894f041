"""Shares the work on one adapter among threads. torch releases the GIL while it copies or reduces a tensor."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol, TypeVar

from loramux.kernels.host import loading_threads

Item = TypeVar("Item")
Result = TypeVar("Result")
HELPERS = loading_threads() - 1
_HELPERS = ThreadPoolExecutor(HELPERS, "helper")


class Map(Protocol):
    """`in_turn` or `side_by_side`."""

    def __call__(self, function: Callable[[Item], Result], items: Iterable[Item], /) -> list[Result]: ...


def in_turn(function: Callable[[Item], Result], items: Iterable[Item], /) -> list[Result]:
    return list(map(function, items))


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item], /) -> list[Result]:
    """As `in_turn`, with the same error if any. No call is still running when this ends.

    The caller takes items too, and waits for no helper to come free, so a large adapter holds up no small one.
    """
    calls = deque(enumerate(partial(function, item) for item in items))
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                place, call = calls.popleft()
            except IndexError:
                return
            try:
                results[place] = call()
            except Exception as error:
                errors[place] = error

    helpers = [_HELPERS.submit(work) for _ in range(min(HELPERS, len(calls) - 1))]
    try:
        work()
        wait([helper for helper in helpers if not helper.cancel()])
        if errors:
            raise errors[min(errors)]
        return [results[place] for place in range(len(results))]
    finally:
        for held in calls, results, errors:  # or a traceback, or a helper's queue, would keep the adapter's file mapped
            held.clear()
