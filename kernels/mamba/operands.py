"""The operands of the Mamba-2 kernels and of their reference."""

import math
from typing import NamedTuple

from torch import Tensor


class MambaShape(NamedTuple):
    """A Mamba-2 layer's sizes.

    A token's projections lie side by side: the output's gates z, then x, B and C, and a time step for each head.
    """

    heads: int
    width: int  # of a head's x
    groups: int  # of consecutive heads, which share B and C
    state: int  # the width of a group's B, and of its C
    taps: int  # of the convolution
    step_limits: tuple[float, float] = (0.0, math.inf)  # that a time step is clamped to

    @property
    def inner(self) -> int:
        """The width of z, and of x."""
        return self.heads * self.width

    @property
    def channels(self) -> int:
        """Those that are convolved: x, B and C."""
        return self.inner + 2 * self.groups * self.state

    @property
    def outputs(self) -> int:
        return self.inner + self.channels + self.heads


class MambaTensors(NamedTuple):
    """A Mamba-2 layer's weights, other than its linear layers' and its norm's, and its recurrent state."""

    filters: Tensor  # [taps + 1, channels] float32. The last tap is the token's own, and the bias follows it
    dynamics: Tensor  # [3, heads] float32: A, the time step's bias, and D
    windows: Tensor  # [slots, taps - 1, channels]: the convolution's last inputs
    memories: Tensor  # [slots, heads, width, state] float32
    drafted: Tensor | None = None  # with --speculate, [slots, most, all projections]: the draft rows after that state
