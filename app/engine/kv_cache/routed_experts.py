"""The experts that each token was routed to, kept on the host in the slots that its KV has on the device.

So whoever gets a page from the prefix cache gets its tokens' experts with it, and no other bookkeeping is needed.
A page that goes to the host tier takes them along, into a second table.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loramux.app.common.messages import RoutedShape
from loramux.app.engine.kv_cache.copies import PageCopies, PageKind
from loramux.app.engine.span import PAGE_SIZE, PageIds, Span, pages_for


class RoutedPages(NamedTuple):
    """One sequence's part of the cache. It holds until the next step's result is written, even if the sequence ends."""

    table: NDArray[Any]
    pages: PageIds

    def read(self, start: int, end: int) -> bytes:
        """[positions, layers, top]."""
        first = start // PAGE_SIZE
        found = self.table[self.pages[first : pages_for(end)].tolist()].reshape(-1, *self.table.shape[2:])
        return found[start - first * PAGE_SIZE : end - first * PAGE_SIZE].tobytes()


class RoutedExpertsCache:
    """It is written and read only as steps' results arrive, and so in the order in which the device used the pages."""

    def __init__(self, shape: RoutedShape, dp_ranks: int, pages: int, host_pages: int = 0) -> None:
        """`pages` are one rank's full pages, which every sequence has for all its tokens, whatever its layers keep."""
        self._tables = np.zeros((dp_ranks, pages, PAGE_SIZE, shape.layers, shape.top), shape.dtype)
        self._spilled = np.zeros((dp_ranks, 1 + host_pages, *self._tables.shape[2:]), shape.dtype)

    def follow(self, orders: Iterable[PageCopies]) -> None:
        """Do as these copies did, before the result of the first step that was launched after them."""
        for order in orders:
            if order.kind == PageKind.FULL and order.to_host:
                self._spilled[order.dp_rank, order.slots] = self._tables[order.dp_rank, order.pages]
            elif order.kind == PageKind.FULL:
                self._tables[order.dp_rank, order.pages] = self._spilled[order.dp_rank, order.slots]

    def write(self, spans: Iterable[Span], chosen: NDArray[Any]) -> None:
        """chosen [rows, layers, top] has the spans' tokens in their order."""
        per_rank = self._tables.shape[1]
        slots = [
            (span.dp_rank * per_rank + span.pages[at // PAGE_SIZE]) * PAGE_SIZE + at % PAGE_SIZE
            for span in spans
            for at in range(span.start, span.start + span.length)
        ]
        self._tables.reshape(-1, *chosen.shape[1:])[slots] = chosen

    def view(self, dp_rank: int, pages: PageIds) -> RoutedPages:
        return RoutedPages(self._tables[dp_rank], pages)
