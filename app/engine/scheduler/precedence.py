"""How requests of different priorities share the steps. With one priority, none of it has any effect.

A first token takes the rest of the step that is running, and then a step with its prompt. So both are kept short:

- A step runs the prompts of one priority, the soonest that has any. Everything later sits that step out, and so can be
  preempted while the step is being scheduled.
- While a sooner priority is there, the prompts of a later one get only so many tokens and so much time.
- Background work gets a small ration of each step while any other is there, and for a while afterwards.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from loramux.app.common.priority import BACKGROUND
from loramux.app.engine.scheduler.step_time import Patience
from loramux.app.engine.sequence import Sequence

LATER_TOKENS = 1024
LATER_TIME, BACKGROUND_TIME = Patience(0, 5), Patience(0, 2)
BACKGROUND_TOKENS = 256  # in a step, of prompts and of decoding together
BACKGROUND_SEQUENCES = 64
BACKGROUND_CONTEXT = 65_536  # positions that its decoding rows attend to, in all
LINGER = 10.0  # seconds. Whoever has just been answered is likely to ask again


class StepShare(NamedTuple):
    """Who takes part in a step."""

    sequences: list[Sequence]  # of those that run, in their order
    priority: float = math.inf  # no later sequence starts
    prompt_tokens: float = math.inf
    starts: float = math.inf  # sequences that may join the batch
    patience: Patience | None = None  # if it is less than that of any stream


class Precedence:
    """Gives each step its `StepShare`."""

    def __init__(self) -> None:
        self._rationed_until = -math.inf

    def contested(self, priorities: list[int], now: float) -> bool:
        """Whether any request must yield in this step. `priorities` are those of all requests, in order."""
        if not priorities:
            return False
        if priorities[0] < BACKGROUND:
            self._rationed_until = now + LINGER
        return priorities[0] < priorities[-1] or (priorities[0] == BACKGROUND and now < self._rationed_until)

    def share(self, running: Collection[Sequence], soonest: int, prompts: int) -> StepShare:
        """Of a contested step. `soonest` is the priority of any request, and `prompts` of any with a prompt to run."""
        sooner = [each for each in running if each.priority <= prompts and each.priority < BACKGROUND]
        if prompts == soonest < BACKGROUND:
            return StepShare(sooner, prompts)
        if prompts < BACKGROUND:
            return StepShare(sooner, prompts, LATER_TOKENS, patience=LATER_TIME)
        background = [each for each in running if each.priority == BACKGROUND]
        taking_part, rows, context = [], 0, 0
        for sequence in background:  # the oldest go on, and the others keep their places until those have ended
            if not sequence.decoding:
                taking_part.append(sequence)
            elif rows < BACKGROUND_SEQUENCES and context < BACKGROUND_CONTEXT:
                taking_part.append(sequence)
                rows, context = rows + 1, context + sequence.length
        starts = max(BACKGROUND_SEQUENCES - len(background), 0) if context < BACKGROUND_CONTEXT else 0
        return StepShare(sooner + taking_part, prompts, BACKGROUND_TOKENS - rows, starts, BACKGROUND_TIME)
