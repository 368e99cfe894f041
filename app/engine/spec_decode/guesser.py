"""The interface of whatever makes a step's drafts, and its implementation for a CPU."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.proposer import Proposer
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory


class Sampled(NamedTuple):
    """A step's sequences, and on the device what they have just drawn. Their `tokens` have all before that."""

    sequences: list[Sequence]
    slots: list[int]  # their request slots
    drawn: Tensor  # [sequences, any] int64, of which each goes on with the first 1 + gained
    gained: Tensor  # [sequences] int64: how many of its draft tokens were right
    forced: Tensor | None  # [sequences, depth] int64: what its grammar forces next, and then -1


class Guesses(NamedTuple):
    """Each sequence's `Draft`, as tensors."""

    tokens: Tensor  # [sequences, depth] int64
    odds: Tensor  # [sequences, depth] float32. Both are 0 past a draft's end
    predicted: Tensor  # [sequences] int64
    held: object = None  # what the device reads until they are made


class Guesser(Protocol):
    def guess(self, sampled: Sampled, depth: int, least: float) -> Guesses:
        """Drafts of up to `depth` tokens, whose odds are above `least`. It must not wait for the device."""


class HostGuesser:
    """Runs a `Proposer` for each sequence."""

    def __init__(self, memories: Mapping[int, ReplyMemory]) -> None:
        self._memories = memories
        self._slots: dict[int, tuple[int, int, Proposer]] = {}  # each one's sequence, and how much of it was certain

    def guess(self, sampled: Sampled, depth: int, least: float) -> Guesses:
        count = len(sampled.slots)
        forced = [[]] * count if sampled.forced is None else sampled.forced.tolist()
        tokens, odds, predicted = [], [], []
        for sequence, slot, drawn, gained, must in zip(
            sampled.sequences, sampled.slots, sampled.drawn.tolist(), sampled.gained.tolist(), forced, strict=True
        ):
            proposer = self._proposer(sequence, slot, array("i", drawn[: 1 + gained]))
            draft = proposer.propose(depth, least, [token for token in must if token >= 0])
            padding = [0] * (depth - len(draft.tokens))
            tokens.append(draft.tokens + padding)
            odds.append(draft.odds + padding)
            predicted.append(draft.predicted)
        return Guesses(torch.tensor(tokens), torch.tensor(odds, dtype=torch.float32), torch.tensor(predicted))

    def _proposer(self, sequence: Sequence, slot: int, drawn: "array[int]") -> Proposer:
        """A draw that lacked its grammar's mask is dropped, so the last ones are taken again from the sequence."""
        if slot in self._slots and self._slots[slot][0] == sequence.id:
            _, certain, proposer = self._slots[slot]
            proposer.tokens[certain:] = sequence.tokens[certain:] + drawn
        else:
            proposer = Proposer(sequence.tokens + drawn, sequence.prompt, self._memories)
        self._slots[slot] = sequence.id, len(sequence.tokens), proposer
        return proposer
