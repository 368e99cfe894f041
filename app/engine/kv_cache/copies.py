"""Copies between the KV cache and its host tier, as the scheduler orders them and learns of their end."""

import heapq
import itertools
from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct


class PageKind(IntEnum):
    """What a pool of the KV cache holds."""

    FULL = 0
    WINDOW = 1
    STATE = 2


class PageCopies(Struct, array_like=True):
    """Copies of one kind and one direction. They begin after all earlier steps and copies, beside later steps."""

    ticket: int  # counts up from 1
    dp_rank: int
    kind: PageKind
    to_host: bool
    pages: list[int]
    slots: list[int]  # on the host, one for each page


class CopyQueue:
    """All ranks' copies, which end in the order in which they were added."""

    def __init__(self) -> None:
        self.done = self._last = 0  # tickets
        self._new: list[PageCopies] = []
        self._awaiting: list[tuple[int, int, Callable[[], None]]] = []  # a heap
        self._order = itertools.count()

    @property
    def busy(self) -> bool:
        return self.done < self._last

    def add(self, dp_rank: int, kind: PageKind, to_host: bool, pages: list[int], slots: list[int]) -> int:
        """Returns their ticket."""
        self._last += 1
        self._new.append(PageCopies(self._last, dp_rank, kind, to_host, pages, slots))
        return self._last

    def after(self, ticket: int, action: Callable[[], None]) -> None:
        """For a ticket that is not done."""
        heapq.heappush(self._awaiting, (ticket, next(self._order), action))

    def take(self) -> list[PageCopies]:
        new, self._new = self._new, []
        return new

    def update(self, done: int) -> None:
        self.done = done
        while self._awaiting and self._awaiting[0][0] <= done:
            heapq.heappop(self._awaiting)[2]()
