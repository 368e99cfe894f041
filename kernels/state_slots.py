"""Where each of a step's sequences finds and leaves its recurrent state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

NO_SLOT = -1
FORK_STRIDE = 64  # tokens: a fork lies a multiple of this into its sequence's rows


class StateSlots(NamedTuple):
    """Five rows of int32, with a column for each sequence in row order:

    reads        the slot of the state before its tokens, or NO_SLOT for zeros. Several may read one slot
    writes       the slot for the state after them, or NO_SLOT for padding. One that differs leaves `reads` as it was
    forks        a slot for the state part of the way through them, or NO_SLOT. Never for a decoding sequence
    fork_tokens  how many of its tokens that state follows: fewer than all
    first_rows   its first row. On the device one more column follows, with the row after the last sequence's

    A slot that one sequence writes or forks is used by no other in that step.
    """

    host: NDArray[np.int32]  # [5, sequences]
    device: Tensor  # [5, capacity]: the same buffer in every step
