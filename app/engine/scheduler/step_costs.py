"""The cost model: how long a step will take, learned from the steps that this device has run.

seconds = a constant + f(rows + tokens) + a·rows + b·context + c·behind + d·pairs, in the words of `Work`.

f is linear between `KNOTS`, since a few rows cost little beside reading the weights, and no term is negative.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loramux.app.engine.span import Span

Floats = NDArray[np.float64]

KNOTS = (0, 8, 32, 128, 512)
TERMS = 1 + len(KNOTS) + 4
KINDS = 128  # of steps that are remembered
MEAN_OF = 8  # about so many of a kind's last steps
HALF_LIFE = 200  # steps, in which a kind that does not run loses half its weight
LEAST_WEIGHT = 0.1  # so that old kinds still settle what recent ones leave open
SMOOTHNESS = 0.03  # the weight of f's having no bend at a knot, which settles the sizes that have not run
RIDGE = 1e-6
REFIT_AFTER = 0.025  # seconds of steps, which keeps fitting under a hundredth of the time


class Work(NamedTuple):
    """What a step's time depends on."""

    rows: int = 0  # that decode
    context: int = 0  # positions that those attend to
    tokens: int = 0  # of prompts
    behind: int = 0  # positions before the prompts' chunks, which are read however short a chunk is
    pairs: int = 0  # of a prompt's token and a position that it attends to

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Work":
        rows, context, chunks = 0, 0, cls()
        for span in spans:
            if span.tokens is None or span.length == 1:
                rows += span.length
                context += span.start
            else:
                chunks = chunks.with_chunk(span.start, span.length)
        return cls(rows, context, *chunks[2:])

    def with_chunk(self, start: int, length: int) -> "Work":
        pairs = length * (start + length // 2)
        return Work(self.rows, self.context, self.tokens + length, self.behind + start, self.pairs + pairs)


@dataclass(slots=True)
class _Kind:
    """Steps whose amounts of work are all within a factor of two."""

    equation: Floats  # their terms for each second, which the right prices sum to 1
    steps: int
    last_step: int


class StepCosts:
    """A least-squares fit of the relative error, in which each kind of step counts once, however often it runs.

    So a long run of decoding does not wash out what is known of prompts, and a step that something else held up has
    little say, as its equation is near zero.
    """

    def __init__(self) -> None:
        self._kinds: OrderedDict[tuple[int, ...], _Kind] = OrderedDict()  # least recently run first
        self._prices = [0.0] * TERMS
        self._steps = 0
        self._unfitted = REFIT_AFTER  # seconds of steps since the last fit

    @property
    def known(self) -> bool:
        """Until a step has been recorded, all costs are 0."""
        return bool(self._kinds)

    def record(self, work: Work, seconds: float) -> None:
        self._steps += 1
        self._unfitted += seconds
        name, equation = tuple(amount.bit_length() for amount in work), np.array(_terms(work)) / seconds
        if kind := self._kinds.get(name):
            kind.steps, kind.last_step = kind.steps + 1, self._steps
            kind.equation += (equation - kind.equation) / min(kind.steps, MEAN_OF)
            self._kinds.move_to_end(name)
        else:
            self._kinds[name] = _Kind(equation, 1, self._steps)
            self._unfitted += REFIT_AFTER * (len(self._kinds) <= TERMS)  # each of the first tells something new
            if len(self._kinds) > KINDS:
                self._forget_one()

    def seconds(self, work: Work) -> float:
        if self._unfitted >= REFIT_AFTER and self._kinds:
            self._prices, self._unfitted = self._fit().tolist(), 0.0
        total: float = sum(map(mul, self._prices, _terms(work)))
        return total

    def decoding(self, rows: int, context: int) -> float:
        """The seconds of a step without prompts."""
        return self.seconds(Work(rows, context))

    def _forget_one(self) -> None:
        """The kind that ran longest ago, but not the one with the most attention: long prompts are rare."""
        deepest = max(self._kinds, key=lambda name: name[-1])
        del self._kinds[next(name for name in self._kinds if name != deepest)]

    def _fit(self) -> Floats:
        kinds = self._kinds.values()
        equations = np.array([kind.equation for kind in kinds])
        ages = self._steps - np.array([kind.last_step for kind in kinds])
        weights = np.maximum(0.5 ** (ages / HALF_LIFE), LEAST_WEIGHT)
        bends = np.zeros((len(KNOTS) - 1, TERMS))
        for n, knot in enumerate(KNOTS[1:]):  # as a share of the shortest step
            bends[n, n + 1 : n + 3] = SMOOTHNESS * knot * equations[:, 0].max() * np.array([1, -1])
        weighted = equations * weights[:, None]
        return _solve_nonnegative(weighted.T @ weighted + bends.T @ bends, weighted.T @ weights)


def _terms(work: Work) -> list[int]:
    size = work.rows + work.tokens
    between = [min(size, high) - low if size > low else 0 for low, high in pairwise((*KNOTS, size))]
    return [1, *between, work.rows, work.context, work.behind, work.pairs]


def _solve_nonnegative(gram: Floats, moments: Floats) -> Floats:
    """Solve the normal equations, each time without the term that came out most negative, until none does."""
    scale, solution = np.sqrt(gram.diagonal()), np.zeros(len(moments))
    kept = np.flatnonzero(scale)
    while True:
        scaled = gram[kept][:, kept] / np.outer(scale[kept], scale[kept]) + RIDGE * np.eye(len(kept))
        found = np.linalg.solve(scaled, moments[kept] / scale[kept])
        if found.min() >= 0:
            solution[kept] = found / scale[kept]
            return solution
        kept = np.delete(kept, found.argmin())
