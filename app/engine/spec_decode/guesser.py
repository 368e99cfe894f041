"""The interface of whatever makes a step's drafts, and its implementation for a CPU."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.proposer import Proposer
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Guess


class Given(NamedTuple):
    """Runs of tokens that a grammar forces, or else a draft head guesses. Each holds while the draft follows it."""

    tokens: Tensor  # [sequences, depth] int64, with -1 past its end
    odds: Tensor  # [sequences, depth] float32: that each is right, if all before it are


class Sampled(NamedTuple):
    """A step's sequences, and on the device what they have just drawn. Their `tokens` have all before that."""

    sequences: list[Sequence]
    slots: list[int]  # their request slots
    drawn: Tensor  # [sequences, any] int64, of which each goes on with the first 1 + gained
    gained: Tensor  # [sequences] int64: how many of its draft tokens were right
    given: Given | None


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
        runs: list[list[Guess]] = [[]] * count
        if given := sampled.given:
            pairs = zip(given.tokens.tolist(), given.odds.tolist(), strict=True)
            runs = [[guess for guess in map(Guess, *pair) if guess.token >= 0] for pair in pairs]
        tokens, odds, predicted = [], [], []
        for sequence, slot, drawn, gained, run in zip(
            sampled.sequences, sampled.slots, sampled.drawn.tolist(), sampled.gained.tolist(), runs, strict=True
        ):
            proposer = self._proposer(sequence, slot, array("i", drawn[: 1 + gained]))
            draft = proposer.propose(depth, least, run)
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
