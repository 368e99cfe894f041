"""How much of a step's time its prompts get, so that the streams beside them keep their pace."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from loramux.app.engine.scheduler.step_costs import StepCosts, Work

LEAST_CHUNK = 64  # tokens. Every prompt gets on, whatever the cost model says
NO_TIME = 1e-6  # seconds. Equal shares of a float may leave this much


class Patience(NamedTuple):
    """A step may last so many seconds, or so many times as long as without its prompts, whichever is longer."""

    seconds: float
    times: float


# A reader does not notice 50 ms. On a slow device prompts still get four fifths of the time.
STREAMS = Patience(0.05, 5)


@dataclass(slots=True)
class Ration:
    """What is left for one tenant's prompts in a step, or for everyone's."""

    tokens: int
    seconds: float

    def __bool__(self) -> bool:
        return self.tokens > 0 and self.seconds > NO_TIME


class StepTime:
    """The seconds that the step being scheduled has `left` for prompts. Without a `Patience` there is no limit."""

    def __init__(self, costs: StepCosts, decoding: Work, patience: Patience | None) -> None:
        self._costs, self._work = costs, decoding
        self.left = math.inf
        if patience and costs.known:
            alone = costs.seconds(decoding if decoding.rows else Work(rows=1))
            self.left = max(patience.seconds, patience.times * alone, alone + 2 * NO_TIME) - alone

    def cut(self, start: int, length: int, seconds: float) -> int:
        """How many of a chunk's tokens fit into so many seconds, at that depth.

        They get at least as long as reading their context takes, or a deep prompt would crawl with no gain to anyone.
        """
        if seconds == math.inf or self._cost(start, length) <= (seconds := max(seconds, 2 * self._cost(start, 0))):
            return length
        fitting = bisect_right(range(1, length), seconds, key=lambda tokens: self._cost(start, tokens))
        others = self._work.rows + self._work.tokens
        return min(max(_round_down(others + fitting) - others, fitting // 2, LEAST_CHUNK), length)

    def spend(self, start: int, length: int, ration: Ration, was_cut: bool) -> None:
        """Add a chunk to the step. One that was cut uses up its ration, and none takes from another's."""
        if ration.seconds < math.inf:
            seconds = ration.seconds if was_cut else min(self._cost(start, length), ration.seconds)
            self._work = self._work.with_chunk(start, length)
            self.left -= seconds
            ration.seconds -= seconds

    def _cost(self, start: int, length: int) -> float:
        return self._costs.seconds(self._work.with_chunk(start, length)) - self._costs.seconds(self._work)


def _round_down(tokens: int) -> int:
    """To its three highest bits: a step of such a size fills the kernels' tiles and the graphs."""
    return tokens - tokens % (1 << max(tokens.bit_length() - 3, 0))
