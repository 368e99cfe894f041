"""Whether there is room for a request, and the count of those that were let in."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from loramux.app.api.callers import Caller
from loramux.app.api.generation import Generation
from loramux.app.api.request import GenerationRequest
from loramux.app.api.visit import Visit, current_visit
from loramux.app.engine_client import EngineClient
from loramux.app.errors import Problem
from loramux.app.settings import Settings


class Ticket:
    """A request's place, from its admission until the engine has ended it."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def follow(self, generation: Generation) -> Generation:
        self._visit.generation = generation
        return generation


class Admission:
    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self.sequences = 0  # admitted, and not yet ended by the engine
        self.held: Counter[Caller] = Counter()  # the same, for each key

    @property
    def waiting(self) -> int:
        return max(0, self.sequences - self._engine.load.running)

    @contextmanager
    def admit(self, caller: Caller, requests: list[GenerationRequest]) -> Iterator[Ticket]:
        visit = current_visit.get()
        visit.requests = requests
        count = sum(request.options.n or 1 for request in requests)
        if self.waiting >= self._settings.max_queue:
            detail = f"The queue is full, at {self._settings.max_queue} requests (--max-queue). Try again shortly."
            raise Problem(429, "queue_full", detail)
        self.sequences += count
        self.held[caller] += count
        try:
            yield Ticket(visit)
        finally:
            self.sequences -= count
            self.held[caller] -= count
            visit.generated = time.monotonic()
