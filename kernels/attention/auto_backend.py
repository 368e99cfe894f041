"""Chooses between FlashInfer's attention and our own, step by step.

Ours takes a step's decoding rows and its prompt rows in one launch, so the prompts' arithmetic hides behind the
others' reads. FlashInfer is faster on long prompts, and can split a few sequences over the card.
"""

import numpy as np
from torch import Tensor

from loramux.kernels.attention.flashinfer_backend import PagedAttention
from loramux.kernels.attention.metadata import AttentionShape, CacheView, Sequences
from loramux.kernels.attention.triton_backend import NO_WINDOW, Launch, OrderedAttention
from loramux.kernels.platform import Platform

FILLED = 1.5  # thread blocks for each SM, of which a decoding row has one for each KV head
BALANCE = 120  # operations that our kernel does in the time that reading a byte takes

# By a head's width and the bytes of a cached value: for steps that only decode, and for those with prompts too.
# `benchmarks/attention.py` times the candidates, on a Hopper. Any other case is left to FlashInfer.
LAUNCHES = {
    (64, 2): (Launch(16, 64, 64, 5, 168), Launch(64, 32, 64, 7)),
    (128, 2): (Launch(64, 32, 128, 7), Launch(64, 32, 128, 5, 168)),
    (128, 1): (Launch(16, 64, 128, 5, 168), Launch(64, 32, 128, 5, 168)),
    (256, 2): (Launch(16, 32, 256, 5), Launch(64, 32, 256, 3)),
}


def paged_attention(
    shape: AttentionShape, page_size: int, pages: Tensor, workspace: Tensor, tokens: int
) -> "PagedAttention | ChosenAttention":
    theirs, device = PagedAttention(shape, page_size, pages, workspace), pages.device
    launches = LAUNCHES.get((shape.width, shape.cache_dtype.itemsize))
    if not Platform.of(device).is_hopper or not launches:
        return theirs
    blocks = FILLED * Platform.of(device).sm_count
    ours = [OrderedAttention(shape, page_size, tokens, device, launch) for launch in launches]
    return ChosenAttention(shape, blocks / shape.kv_heads, ours, theirs)


class ChosenAttention:
    def __init__(
        self, shape: AttentionShape, least_rows: float, ours: list[OrderedAttention], theirs: PagedAttention
    ) -> None:
        self._shape, self._least_rows, (self._decoding, self._mixed), self._theirs = shape, least_rows, ours, theirs
        self._chosen: OrderedAttention | PagedAttention = theirs
        self._warm = False

    def plan(self, sequences: Sequences, fixed: bool) -> None:
        """Where all rows decode, only their number decides, so a CUDA graph always has the same kernel."""
        decoding, new, lengths = sequences[:3]
        if decoding < self._least_rows:
            self._chosen = self._theirs
        elif decoding == len(new):
            self._chosen = self._decoding
        else:
            shape = self._shape
            pairs = new * np.minimum(lengths - new / 2, shape.window or NO_WINDOW)
            hidden = pairs[decoding:].sum() * shape.heads <= pairs[:decoding].sum() * shape.kv_heads * BALANCE
            self._chosen = self._mixed if hidden else self._theirs
        self._chosen.plan(sequences, fixed)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        if not self._warm:  # no step that is rehearsed at the start would compile it. Unplanned, it has no work
            self._mixed.run(queries, cache, out, view)
            self._warm = True
        self._chosen.run(queries, cache, out, view)
