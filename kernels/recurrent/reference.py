"""How the torch references of GDN and of Mamba-2 read, fork and write their sequences' states."""

from typing import Generic, TypeVar

import torch
from torch import Tensor

from loramux.kernels.attention.metadata import NO_SLOT, AttentionMetadata

LEAST_SQUARE = 1e-6  # added to the squared length of GDN's query or key, as it is normalized
# Two of a layer's weights, and then its windows, its memories and its `drafted`.
Tensors = TypeVar("Tensors", bound=tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None])


class TorchRecurrence(Generic[Tensors]):
    """A recurrent layer's backend on a CPU, which takes a sequence at a time. A subclass has the arithmetic."""

    verifies = True

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        self._slots, self._lengths = metadata.states.host.T.tolist(), metadata.new_tokens.tolist()
        replays, behind, decoding = metadata.states.replays, metadata.behind, slice(metadata.decoding)
        self._replayed = [] if replays is None or behind is None else (replays[decoding] - behind[decoding]).tolist()

    def run(self, y: Tensor, tensors: Tensors, out: Tensor) -> None:
        """y is [tokens, all projections], and out has a row for each token.

        A state takes in a draft token only in the next step, once it has proved right. Until then it is in `drafted`.
        """
        _, _, windows, memories, drafted = tensors
        for n, (read, write, fork, fork_tokens, first) in enumerate(self._slots):
            window = torch.zeros_like(windows[0]) if read == NO_SLOT else windows[read]
            memory = torch.empty_like(memories[0]) if write == NO_SLOT else memories[write]
            if read == NO_SLOT:
                memory.zero_()
            elif read != write:
                memory.copy_(memories[read])
            certain = new = self._lengths[n]
            rows, results = y[first : first + new], out[first : first + new]
            if drafted is not None and n < len(self._replayed):
                certain = 1
                if replayed := self._replayed[n]:
                    window = self._advance(drafted[read, :replayed], tensors, window, memory)
                if write != NO_SLOT:
                    drafted[write, : new - 1] = rows[1:]
            if fork != NO_SLOT:
                window = self._advance(rows[:fork_tokens], tensors, window, memory, results)
                windows[fork], memories[fork] = window, memory
            start = 0 if fork == NO_SLOT else fork_tokens
            window = self._advance(rows[start:certain], tensors, window, memory, results[start:])
            if certain < new:
                self._advance(rows[certain:], tensors, window, memory.clone(), results[certain:])
            if write != NO_SLOT:
                windows[write] = window

    def _advance(
        self, y: Tensor, tensors: Tensors, window: Tensor, memory: Tensor, out: Tensor | None = None
    ) -> Tensor:
        """Take some rows into the memory, write their results to the start of `out`, and return the next window."""
        raise NotImplementedError


def convolved(inputs: Tensor, filters: Tensor) -> Tensor:
    """[tokens, channels] float32, from inputs that start with the window."""
    tokens = len(inputs) - len(filters) + 1
    total = inputs[:tokens] * filters[0]
    for tap in range(1, len(filters)):
        total.addcmul_(inputs[tap : tap + tokens], filters[tap])
    return total
