"""What the sampler and its logits processors know of a sequence, and of the rows of a step's logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.transfer import upload

Mask = NDArray[np.bool_]


class NewSequence(NamedTuple):
    """A sequence that takes a request slot."""

    settings: SamplingParams
    vocab_size: int
    tokens: Sequence[int]  # its prompt and its reply so far. They go on growing, and may be one token behind
    prompt_length: int


@dataclass(slots=True)
class LogitRows:
    """Some rows of a step's logits. Those of draft tokens come last."""

    slots: NDArray[np.int64]  # each one's request slot
    positions: NDArray[np.int64]  # of the token that each samples
    drafts: Sequence[Sequence[int]]  # for each of the last rows: the tokens that it takes as generated
    device: torch.device

    @property
    def first_draft(self) -> int:
        return len(self.slots) - len(self.drafts)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self.device)

    def select(self, x: Tensor, mask: Mask) -> Tensor:
        return x if mask.all() else x.index_select(0, self.upload(np.flatnonzero(mask)))

    def change(self, x: Tensor, mask: Mask, change: Callable[[Tensor, "LogitRows"], Tensor]) -> Tensor:
        """Apply `change` to the rows of x that are in `mask`. The others cost nothing."""
        if not mask.any():
            return x
        if mask.all():
            return change(x, self)
        drafts = list(compress(self.drafts, mask[self.first_draft :]))
        index, rows = (
            self.upload(np.flatnonzero(mask)),
            LogitRows(self.slots[mask], self.positions[mask], drafts, self.device),
        )
        return x.index_copy_(0, index, change(x.index_select(0, index), rows))
