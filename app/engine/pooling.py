"""Pooling as the scheduler sees it: which hidden states a sequence wants, and what it makes of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from loramux.app.common.messages import Pooling


class PoolingState:
    """An embedding or a head's scores in the making. Its positions may come from several steps."""

    def __init__(self, asked: Pooling) -> None:
        self.scheduled = asked.start  # the next position whose hidden state it wants
        self.asked = asked
        self._parts: list[NDArray[Any]] = []

    def take(self, end: int) -> range:
        """The positions before `end` that it wants, and has not been given. It is then to be given them."""
        positions = range(self.scheduled, min(end, self.asked.end))
        self.scheduled += len(positions)
        return positions

    def add(self, pooled: NDArray[Any]) -> None:
        """Take what `runner/pooler.py` made of one step's rows: their sum, or their scores."""
        self._parts.append(pooled.copy())  # it is a view of the whole step's pinned memory

    def result(self) -> NDArray[np.float32]:
        if self.asked.scores:
            return np.concatenate(self._parts)
        mean: NDArray[np.float64] = np.sum(self._parts, axis=0) / (self.asked.end - self.asked.start)
        return mean.astype(np.float32)
