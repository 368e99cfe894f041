"""Chooses between FlashInfer's attention and our own, step by step.

Ours takes a step's decoding rows and its prompt rows in one launch, so the prompts' arithmetic hides behind the
others' reads. FlashInfer is faster on long prompts, and can split a few sequences over the card.
"""

import numpy as np
import torch
from torch import Tensor

from loramux.kernels.attention import PagedAttention
from loramux.kernels.attention_reference import AttentionShape, CacheView, Sequences
from loramux.kernels.ordered_attention import NO_WINDOW, OrderedAttention

FILLED = 1.5  # thread blocks for each SM, of which a decoding row has one for each KV head
BALANCE = 120  # operations that our kernel does in the time that reading a byte takes


def paged_attention(
    shape: AttentionShape, page_size: int, pages: Tensor, workspace: Tensor, tokens: int
) -> "PagedAttention | ChosenAttention":
    """Ours is used only where it has been timed: see `benchmarks/attention.py`."""
    theirs, device = PagedAttention(shape, page_size, pages, workspace), pages.device
    if torch.cuda.get_device_capability(device)[0] != 9 or shape.width > 256:
        return theirs
    blocks = FILLED * torch.cuda.get_device_properties(device).multi_processor_count
    return ChosenAttention(shape, blocks / shape.kv_heads, OrderedAttention(shape, page_size, tokens, device), theirs)


class ChosenAttention:
    def __init__(
        self, shape: AttentionShape, least_rows: float, ours: OrderedAttention, theirs: PagedAttention
    ) -> None:
        self._shape, self._least_rows, self._ours, self._theirs = shape, least_rows, ours, theirs
        self._chosen: OrderedAttention | PagedAttention = theirs

    def plan(self, sequences: Sequences, fixed: bool) -> None:
        """Where all rows decode, only their number decides, so a CUDA graph always has the same kernel."""
        decoding, new, lengths = sequences[:3]
        suits = decoding >= self._least_rows
        if suits and decoding < len(new):
            shape = self._shape
            pairs = new * np.minimum(lengths - new / 2, shape.window or NO_WINDOW)
            suits = pairs[decoding:].sum() * shape.heads <= pairs[:decoding].sum() * shape.kv_heads * BALANCE
        self._chosen = self._ours if suits else self._theirs
        self._chosen.plan(sequences, fixed)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        self._chosen.run(queries, cache, out, view)
