"""Keeps low-priority requests from filling host memory with their adapters.

A request holds its adapters there while it waits in the engine's queue, and one of low priority may wait for long.
Without a bound, others would find no room for theirs, and every loader busy.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from loramux.app.api.serving.context import RequestContext
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.messages import HostAdapter

LOADS = 8  # at once: a third of the host tier's

NamedAdapters = tuple[tuple[str, float], ...]  # one, or a mix. A split, or an id that is pushed, has several versions
T = TypeVar("T", bound=Hashable)


@dataclass(eq=False)
class Reservation:
    """One HTTP request's room for all its adapters."""

    priority: int
    tenant: str
    names: set[NamedAdapters]
    granted: asyncio.Future[None]
    copies: set[HostAdapter] = field(default_factory=set)  # what the names turned out to mean


class LowPriorityAdapters:
    """The adapters that low-priority requests hold.

    Further ones wait for room: the soonest priority first, and there the tenant with the fewest requests let in.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget  # bytes
        self._lines: dict[tuple[int, str], dict[Reservation, None]] = {}  # by priority and tenant, oldest first
        self._tenants: Counter[str] = Counter()  # these three count the reservations that were granted
        self._names: Counter[NamedAdapters] = Counter()
        self._copies: Counter[HostAdapter] = Counter()
        self._loaded: set[NamedAdapters] = set()

    async def reserve(
        self, requests: list[GenerationRequest], context: RequestContext, held: ExitStack
    ) -> Callable[[set[HostAdapter]], None]:
        """Wait for room, which counts until `held` closes. Returns a function to call with what was then leased."""
        if not (names := {tuple(request.adapters) for request in requests if request.adapters}):
            return lambda copies: None
        own = Reservation(context.priority, context.caller.tenant, names, asyncio.get_running_loop().create_future())
        self._lines.setdefault((own.priority, own.tenant), {})[own] = None
        held.callback(self._release, own)
        self._grant()
        if not own.granted.done():
            await context.wait_for(own.granted, "The client left while the request waited for host memory.")
        return partial(self._learn_sizes, own)

    def _learn_sizes(self, own: Reservation, copies: set[HostAdapter]) -> None:
        own.copies = copies
        self._copies.update(copies)
        self._loaded |= own.names
        self._grant()

    def _grant(self) -> None:
        while self._lines:
            line = min(self._lines, key=lambda line: (line[0], self._tenants[line[1]]))
            if not self._has_room((first := next(iter(self._lines[line]))).names):
                return
            self._leave_line(first)
            self._tenants[first.tenant] += 1
            self._names.update(first.names)
            first.granted.set_result(None)

    def _has_room(self, names: set[NamedAdapters]) -> bool:
        """One that is not loaded yet is taken to be as large as the largest. A request alone always has room."""
        if not self._names:
            return True
        new, sizes = sum(name not in self._names for name in names), [copy.size for copy in self._copies]
        if not new:  # which adds nothing, unless names mean several versions
            return len(sizes) <= len(self._loaded) or sum(sizes) <= self._budget
        loading = len(self._names) - len(self._loaded)
        return bool(sizes) and loading < LOADS and sum(sizes) + (loading + new) * max(sizes) <= self._budget

    def _leave_line(self, own: Reservation) -> None:
        line = self._lines[own.priority, own.tenant]
        del line[own]
        if not line:
            del self._lines[own.priority, own.tenant]

    def _release(self, own: Reservation) -> None:
        if own.granted.done():
            _count_down(self._tenants, [own.tenant])
            _count_down(self._names, own.names)
            _count_down(self._copies, own.copies)
            self._loaded -= {name for name in own.names if name not in self._names}
        else:
            self._leave_line(own)
        self._grant()


def _count_down(counter: Counter[T], keys: Iterable[T]) -> None:
    for key in keys:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]
