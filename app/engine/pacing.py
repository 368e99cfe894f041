"""When to schedule the next step. A request that arrives after that must wait one whole step more."""

import time
from collections import deque

MARGIN = 0.002  # seconds before the running step is due to end at which the next should be launched
LONGEST_HOLD = 0.010


class Pacer:
    """Spends the time that the host would idle after a launch before the launch instead.

    That time is learned from the last few steps, so a host that barely keeps up is never held back.
    """

    def __init__(self) -> None:
        self._spare: deque[float] = deque([0.0], maxlen=8)

    def deadline(self) -> float:
        return time.perf_counter() + min(min(self._spare) - MARGIN, LONGEST_HOLD)

    def record(self, idle: float) -> None:
        """The seconds for which the host idled in a turn that launched only decoding rows."""
        self._spare.append(idle)
