"""What the kernels of GDN and of Mamba-2 are told of a step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.kernels.attention.metadata import FORK_STRIDE, AttentionMetadata

CHUNK = FORK_STRIDE  # tokens of a prompt that are taken together, so that a fork lies between two chunks


class RecurrentPlan(NamedTuple):
    """A step's decoding sequences, and then its prompts."""

    slots: tuple[Tensor, ...]  # the rows of `StateSlots`
    decoding: int
    prompts: int
    chunks: Tensor | None  # [chunks, 2] int32: each one's sequence, and its first token there. None with no prompts
    runs: int  # thread blocks for the decoding sequences, where those may have draft tokens
    run_operands: tuple[Tensor | None, ...]  # the tensors that `runs.open_run` takes
    decoding_rows: int

    def rows_of_runs(self, most: int) -> int:
        """Each run has room before it for so many replayed tokens."""
        return self.decoding_rows + self.runs * most


def plan_step(metadata: AttentionMetadata, fixed: bool) -> RecurrentPlan:
    """With `fixed`, each of a CUDA graph's rows may be a sequence."""
    assert metadata.states
    table, decoding, new, chunks = metadata.states.device, metadata.decoding, metadata.new_tokens, None
    reads, writes, *_, first_rows = slots = table.unbind()
    if len(counts := -(-new[decoding:] // CHUNK)):
        owners = np.repeat(np.arange(len(counts)), counts)
        starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * CHUNK
        chunks = torch.from_numpy(np.stack([owners + decoding, starts], 1).astype(np.int32))
        if table.is_cuda:
            chunks = chunks.pin_memory().to(table.device, non_blocking=True)
    rows, operands = int(new[:decoding].sum()), (reads, writes, first_rows, metadata.states.replays, metadata.behind)
    return RecurrentPlan(slots, decoding, len(counts), chunks, rows if fixed else decoding, operands, rows)
