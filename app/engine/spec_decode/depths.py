"""How many rows each sequence's draft gets: those that give the most tokens for a step's time."""

import numpy as np
from numpy.typing import NDArray

from loramux.app.engine.scheduler.step_costs import KNOTS, StepCosts

Floats = NDArray[np.float64]

STEP_ROWS = 8  # where steps are not timed, one is taken to cost its rows, and so many more for reading the weights
WORTHWHILE = 1.03  # times the tokens a second that drafts must promise, to pay for making them


class RowPrices:
    """What a step costs with more rows."""

    def __init__(self, costs: StepCosts | None, reads_once: bool) -> None:
        """A CPU's steps are not timed, as its time is shared. With `reads_once`, draft rows add no KV to be read."""
        self._costs, self._reads_once = costs, reads_once
        self.stall = 0.0  # seconds for which the device idles after a step with drafts

    def of(self, sequences: int, context: int, room: int) -> Floats:
        """With each number of draft rows up to `room`. `context` is the sum of the sequences' lengths."""
        rows, costs = np.arange(sequences, sequences + room + 1, dtype=np.float64), self._costs
        if not (costs and costs.known):
            return rows + STEP_ROWS
        knots = [sequences, *(knot for knot in KNOTS if sequences < knot < sequences + room), sequences + room]
        seconds = [costs.decoding(n, context if self._reads_once else context * n // sequences) for n in knots]
        prices = np.interp(rows, knots, seconds)
        prices[1:] = prices[1:] * WORTHWHILE + self.stall
        return prices


def choose_depths(odds: Floats, prices: Floats) -> list[int]:
    """odds [sequences, depth] is that a draft is right that far. The likeliest tokens get the rows that pay."""
    ranked = np.argsort(-odds, axis=None, kind="stable")[: len(prices) - 1]
    tokens = np.append(len(odds), odds.flat[ranked]).cumsum()
    count = np.argmax(tokens / prices[: len(tokens)])
    depths: list[int] = np.bincount(ranked[:count] // odds.shape[1], minlength=len(odds)).tolist()
    return depths
