"""Pooling as the scheduler sees it: which hidden states a sequence wants, and what it makes of them."""

import numpy as np
from numpy.typing import NDArray


class PoolingState:
    """An embedding in the making: the mean of a prompt's last hidden states, which may come from several steps."""

    def __init__(self, start: int, end: int) -> None:
        self.scheduled = start  # the next position whose hidden state it wants
        self._count = end - start
        self._sum: NDArray[np.float64] = np.zeros(1)

    def add(self, pooled: NDArray[np.float64]) -> None:
        """Take what `runner/pooler.py` made of one step's rows."""
        self._sum = self._sum + pooled

    def result(self) -> NDArray[np.float32]:
        return (self._sum / self._count).astype(np.float32)
