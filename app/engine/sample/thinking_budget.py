"""When a reply's reasoning has used up its budget of tokens, and must be closed."""

from collections.abc import Sequence

import numpy as np

from loramux.app.common.sampling_params import ThinkingBudget


def still_thinking(budget: ThinkingBudget, reply: Sequence[int]) -> tuple[bool, set[int]]:
    """Whether the reply so far ends within reasoning, and if not, the tokens with which it would open some."""
    closed = np.flatnonzero(np.asarray(reply) == budget.closer)
    if budget.opened and not len(closed):
        return True, set()
    start = int(closed[-1]) + 1 if len(closed) else 0
    begun = tuple(reply[start : start + max(map(len, budget.openers))])
    if any(begun[: len(opener)] == opener for opener in budget.openers):
        return True, set()
    return False, {opener[-1] for opener in budget.openers if opener[:-1] == begun}
