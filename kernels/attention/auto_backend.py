"""The GPU's default attention backend: our Triton kernel, and FlashInfer for the prompt rows on which it is faster.

Ours takes all decoding rows. It also takes prompts whose arithmetic hides behind those rows' reads, or that are too
short to fill the card unless their keys are split. On a first start it takes all rows, until FlashInfer's
module has been built in the background.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from loramux.kernels.attention.handover import first_rows, rows_to_keep
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.platform import Platform

if TYPE_CHECKING:
    from loramux.kernels.attention.flashinfer_backend import FlashInferAttention

WIDEST_FA3 = 256


def uses_flashinfer(shape: AttentionShape, platform: Platform) -> bool:
    """On a Hopper only FlashAttention-3 is worth building, which takes an FP8 cache only with FP8 queries."""
    plain = not shape.window and shape.cache_dtype == shape.dtype and shape.width <= WIDEST_FA3
    return plain or not platform.is_hopper


class AutoAttention:
    """Divides each step's rows between the kernels."""

    verifies = True

    def __init__(self, shape: AttentionShape, page_size: int, tokens: int, workspace: Tensor) -> None:
        self._shape, self._platform = shape, Platform.of(workspace.device)
        self._triton = TritonAttention(shape, page_size, tokens, workspace.device, workspace=workspace)
        self._flashinfer: FlashInferAttention | None = None
        if uses_flashinfer(shape, self._platform):
            from loramux.kernels.attention import flashinfer_backend

            self._flashinfer = flashinfer_backend.FlashInferAttention(shape, page_size, workspace)
        self._chosen: list[TritonAttention | FlashInferAttention] = []
        self._unused: list[TritonAttention | FlashInferAttention] = [self._triton]
        if self._flashinfer and self._flashinfer.is_built:
            self._unused.append(self._flashinfer)

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """With `fixed`, all rows decode, so a full CUDA graph always has the same kernels."""
        rows, decoding = int(metadata.new_tokens.sum()), int(metadata.new_tokens[: metadata.decoding].sum())
        if fixed or decoding == rows or not (self._flashinfer and self._flashinfer.is_built):
            kept = rows
        else:
            hopper = self._platform.is_hopper
            kept = rows_to_keep(metadata, self._shape, self._platform.sm_count) if hopper else decoding
        self._chosen = []
        if kept:
            self._triton.plan(first_rows(metadata, kept) if kept < rows else metadata, fixed)
            self._chosen.append(self._triton)
        if self._flashinfer and kept < rows:
            self._flashinfer.plan(metadata, fixed, kept)
            self._chosen.append(self._flashinfer)
        for backend in self._unused:  # the first step runs on all, so that none is compiled while requests wait
            if backend not in self._chosen:
                backend.plan(metadata, fixed=True)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        for backend in self._unused + self._chosen:
            backend.run(queries, cache, out, view)
        self._unused = []
