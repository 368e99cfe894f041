"""A pool of threads in which no one's backlog holds up another's."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import NoReturn


class Lanes:
    """A fair thread pool. A lane runs its jobs one at a time, in order, and lanes take turns. A job must not raise."""

    def __init__(self, threads: int) -> None:
        self._jobs: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._turns: SimpleQueue[Hashable] = SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def add(self, lane: Hashable, job: Callable[[], None]) -> None:
        with self._lock:
            if lane in self._jobs:
                self._jobs[lane].append(job)
            else:
                self._jobs[lane] = deque([job])
                self._turns.put(lane)

    def _work(self) -> NoReturn:
        while True:
            lane = self._turns.get()
            self._jobs[lane].popleft()()
            with self._lock:
                if self._jobs[lane]:
                    self._turns.put(lane)
                else:
                    del self._jobs[lane]
