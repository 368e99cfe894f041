"""Whether there is room for a request, and the count of those that were let in."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from loramux.app.api.callers import Caller
from loramux.app.api.quota import Quota, Ticket
from loramux.app.api.request import GenerationRequest
from loramux.app.api.visit import current_visit
from loramux.app.engine_client import EngineClient
from loramux.app.errors import Problem
from loramux.app.settings import Settings


class Admission:
    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self.sequences = 0  # admitted, and not yet ended by the engine
        self.quota = cache(Quota)

    @property
    def waiting(self) -> int:
        return max(0, self.sequences - self._engine.load.running)

    @contextmanager
    def admit(self, caller: Caller, requests: list[GenerationRequest]) -> Iterator[Ticket]:
        visit, quota = current_visit.get(), self.quota(caller)
        visit.requests = requests
        count = sum(request.sequences for request in requests)
        if self.waiting >= self._settings.max_queue:
            detail = f"The queue is full, at {self._settings.max_queue} requests (--max-queue). Try again shortly."
            raise Problem(429, "queue_full", detail)
        quota.tokens.check()
        quota.enter(ticket := Ticket(visit, count))
        self.sequences += count
        try:
            yield ticket
        finally:
            self.sequences -= count
            visit.generated = time.monotonic()
            asyncio.get_running_loop().call_soon(quota.leave, ticket)  # once its last token has been folded in

    @contextmanager
    def admit_change(self, caller: Caller) -> Iterator[None]:
        """A change to an adapter counts as a request and a sequence of its key, and takes no place in the queue."""
        quota = self.quota(caller)
        quota.enter(ticket := Ticket(current_visit.get(), 1))
        try:
            yield
        finally:
            quota.leave(ticket)
