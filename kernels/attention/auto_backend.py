"""The GPU's default attention backend, which chooses between FlashInfer and our Triton kernel step by step.

Ours takes a step's decode and prefill rows in one launch, so the prompts' arithmetic hides behind the
others' reads. FlashInfer is faster on long prompts, and can split a few sequences over the card.
"""

import numpy as np
from torch import Tensor

from loramux.kernels.attention.flashinfer_backend import FlashInferAttention
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.triton_backend import NO_WINDOW, TritonAttention
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.attention import LAUNCHES

FILLED = 1.5  # thread blocks for each SM, of which a decoding row has one for each KV head
BALANCE = 120  # operations that our kernel does in the time that reading a byte takes


def select_attention(
    shape: AttentionShape, page_size: int, pages: Tensor, workspace: Tensor, tokens: int
) -> "FlashInferAttention | AutoAttention":
    flashinfer, device = FlashInferAttention(shape, page_size, pages, workspace), pages.device
    launches = LAUNCHES.get((Platform.of(device).architecture, shape.width, shape.cache_dtype.itemsize))
    if not launches or shape.softcap:
        return flashinfer
    blocks = FILLED * Platform.of(device).sm_count
    triton = [TritonAttention(shape, page_size, tokens, device, launch) for launch in launches]
    return AutoAttention(shape, blocks / shape.kv_heads, triton, flashinfer)


class AutoAttention:
    """Plans each step on the backend that is faster for it."""

    def __init__(
        self, shape: AttentionShape, least_rows: float, triton: list[TritonAttention], flashinfer: FlashInferAttention
    ) -> None:
        self._shape, self._least_rows, self._flashinfer = shape, least_rows, flashinfer
        self._decoding, self._mixed = triton
        self._chosen: TritonAttention | FlashInferAttention = flashinfer
        self._warm = False

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """Where all rows decode, only their number decides, so a CUDA graph always has the same kernel."""
        decoding, new, lengths = metadata[:3]
        if decoding < self._least_rows:
            self._chosen = self._flashinfer
        elif decoding == len(new):
            self._chosen = self._decoding
        else:
            shape = self._shape
            pairs = new * np.minimum(lengths - new / 2, shape.window or NO_WINDOW)
            hidden = pairs[decoding:].sum() * shape.heads <= pairs[:decoding].sum() * shape.kv_heads * BALANCE
            self._chosen = self._mixed if hidden else self._flashinfer
        self._chosen.plan(metadata, fixed)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        if not self._warm:  # no dummy run at the start would compile it. Unplanned, it has no work
            self._mixed.run(queries, cache, out, view)
            self._warm = True
        self._chosen.run(queries, cache, out, view)
