"""Attention metadata: what every attention backend is told of a step and of a layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # the scheduler reads FORK_STRIDE, and imports no torch
    import torch
    from torch import Tensor

NO_SLOT = -1
FORK_STRIDE = 64  # tokens: a fork lies a multiple of this into its sequence's rows
MOST_BEHIND = 16  # tokens: the largest value in `AttentionMetadata.behind`


class StateSlots(NamedTuple):
    """Where each sequence finds and leaves its recurrent state.

    Five rows of int32, with a column for each sequence in row order:

    reads        the slot of the state before its tokens, or NO_SLOT for zeros. Several may read one slot
    writes       the slot for the state after them, or NO_SLOT for padding. One that differs leaves `reads` as it was
    forks        a slot for the state part of the way through them, or NO_SLOT. Never for a decoding sequence
    fork_tokens  how many of its tokens that state follows: fewer than all
    first_rows   its first row. On the device all further columns have the row after the last sequence's, and no slots

    A slot that one sequence writes or forks is used by no other in that step.
    """

    host: NDArray[np.int32]  # [5, sequences]
    device: Tensor  # [5, capacity]: the same buffer in every step
    replays: Tensor | None = None  # [capacity]: its last step's draft tokens, of which all but `behind` were right


class AttentionMetadata(NamedTuple):
    """A step's sequences in row order, with their page tables.

    The first `decoding` have one new token each. For a backend that `verifies`, they may have draft tokens too, and
    may have been planned before the host knew how many of their last drafts were right. Their `lengths` and pages
    are then upper bounds, and `behind` says how much shorter each really is. It is given in every step or in none.
    """

    decoding: int
    new_tokens: NDArray[np.int32]
    lengths: NDArray[np.int32]  # with the new tokens
    page_starts: NDArray[np.int32]  # [sequences + 1], into `pages`
    pages: Tensor  # int32, on the device
    states: StateSlots | None = None  # for a model with recurrent layers
    skipped: NDArray[np.int32] | int = 0  # each one's tokens before its first page here, which `lengths` leaves out
    host_pages: NDArray[np.int32] | None = None  # as `pages`. A backend finds shared prefixes in it
    behind: Tensor | None = None  # int32 for each sequence, on the device: the same buffer in every step
    # [images, 3]: a sequence, the first of its new tokens that see each other both ways, and how many they are
    two_way: NDArray[np.int32] | None = None


class AttentionShape(NamedTuple):
    """An attention layer's sizes, which are all that a plan depends on. Layers with the same share a backend."""

    heads: int
    kv_heads: int
    width: int
    window: int | None  # how many tokens a token sees, itself among them
    scale: float
    dtype: torch.dtype
    cache_dtype: torch.dtype
    softcap: float | None = None  # scores become softcap·tanh(score / softcap)


class CacheView(NamedTuple):
    """What differs between layers that share a backend: the scales of an FP8 KV cache, and attention sinks."""

    key_scale: float | None = None  # what an FP8 cache's keys are multiplied by
    value_scale: float | None = None
    sinks: Tensor | None = None  # [heads] float32: one more score in each head's softmax, whose value is zero
