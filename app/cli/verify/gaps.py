"""The gap between the server's numbers and the reference's, and its bound, as docs/support.md has it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loramux.app.cli.verify.report import Gap, Measure
from loramux.app.cli.verify.trials import Trial

Numbers = NDArray[np.float64]

FLOAT32_BOUND = 1e-3
TIMES_BFLOAT16 = 2
CONTROL = 1.1  # a scale that a check should tell from 1
FEWEST = 100  # prompts' logprobs from which a bound of their own is estimated
EXPLAINED = 0.7  # the share of the squared gap that another scale must account for, to be named as the cause


@dataclass(frozen=True)
class Measurement:
    """The same numbers by several ways of computing them, each end to end."""

    served: Numbers
    exact: Numbers  # PEFT in float32
    rounded: Numbers | None  # PEFT in bfloat16. None for a server that rounds nothing
    misscaled: Numbers | None  # as `exact`, at the CONTROL scale

    def gaps(self, trials: list[Trial], are_scores: bool) -> list[Gap]:
        decoded = np.concatenate([np.arange(len(each.values))[::-1] < len(each.reply) for each in trials])
        everything = np.ones_like(decoded)
        if are_scores:
            return [self._gap("scores", everything)]
        if min((~decoded).sum(), decoded.sum()) < (1 if self.rounded is None else FEWEST):
            return [self._gap("logprobs", everything)]
        return [self._gap("prompts", ~decoded), self._gap("decoding", decoded)]

    def likely_scale(self) -> float | None:
        """The scale at which the reference would be closest to the server, if that accounts for the gap."""
        assert self.misscaled is not None
        gap, step = self.served - self.exact, self.misscaled - self.exact
        if (gap @ step) ** 2 > EXPLAINED * (gap @ gap) * (step @ step):
            return float(1 + (CONTROL - 1) * (gap @ step) / (step @ step))
        return None

    def _gap(self, of: str, chosen: NDArray[np.bool_]) -> Gap:
        measure: Measure = "largest" if self.rounded is None else "rms"

        def distance(one: Numbers, other: Numbers) -> float:
            apart = np.abs(one - other)[chosen]
            return float(apart.max() if measure == "largest" else np.sqrt(np.square(apart).mean()))

        bound = FLOAT32_BOUND if self.rounded is None else TIMES_BFLOAT16 * distance(self.rounded, self.exact)
        control = None
        if self.misscaled is not None:  # a scale that is as much too low moves each number about as far the other way
            control = min(distance(self.served, each) for each in (self.misscaled, 2 * self.exact - self.misscaled))
        return Gap(of, int(chosen.sum()), measure, distance(self.served, self.exact), bound, control)


def end_to_end(rows: list[list[float]]) -> Numbers:
    return np.array([value for row in rows for value in row], np.float64)
