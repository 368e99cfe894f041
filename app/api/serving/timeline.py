"""When a traced request passed from one stage to the next. Its spans are made of this once it has ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from loramux.app.common.messages import Milestone

Moment = Milestone | Literal["admitted", "submitted"]
MAX_LOADS = 16  # a batch may name thousands of adapters


@dataclass
class AdapterLoad:
    """The wait for a request's adapters to be in host memory, with their tokenizer."""

    references: list[str]
    start: float
    end: float | None = None  # None: the request ended here


@dataclass
class Timeline:
    """Times are by `time.monotonic`, which the engine's process shares."""

    moments: dict[Moment, float] = field(default_factory=dict)
    loads: list[AdapterLoad] = field(default_factory=list)

    def mark(self, moment: Moment, at: float | None = None) -> None:
        """Of several prompts, the earliest counts."""
        at = at or time.monotonic()
        self.moments[moment] = min(at, self.moments.get(moment, at))

    @contextmanager
    def loading(self, adapters: list[tuple[str, float]]) -> Iterator[None]:
        load = AdapterLoad([reference for reference, _ in adapters], time.monotonic())
        if len(self.loads) < MAX_LOADS:
            self.loads.append(load)
        yield
        load.end = time.monotonic()
