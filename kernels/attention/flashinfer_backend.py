"""The FlashInfer attention backend, for prompts: FlashAttention-3 on a Hopper, and FlashAttention-2 elsewhere.

Planning copies from pinned buffers: the caller waits for those copies before it plans again.
"""

from concurrent.futures import Future

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.sinks import apply_sinks
from loramux.kernels.compiling.flashinfer_modules import backend_of, prefill_module
from loramux.kernels.platform import Platform


class FlashInferAttention:
    """Paged attention through FlashInfer's batch prefill wrapper. No CUDA graph can replay it."""

    def __init__(self, shape: AttentionShape, page_size: int, workspace: Tensor) -> None:
        self._shape = shape.heads, shape.kv_heads, shape.width, page_size
        self._options = {
            "q_data_type": shape.dtype,
            "kv_data_type": shape.cache_dtype,
            "window_left": shape.window - 1 if shape.window else -1,
            "sm_scale": shape.scale,
            "logits_soft_cap": shape.softcap,
        }
        platform = Platform.of(workspace.device)
        self._module = module_for(shape, platform)
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend_of(platform))
        self._rows = slice(0)

    @property
    def is_built(self) -> bool:
        """Until then `plan` waits for the compiler, or raises its failure."""
        return self._module.done() and not self._module.exception()

    def plan(self, metadata: AttentionMetadata, fixed: bool, first_row: int = 0) -> None:
        """For the step's rows from `first_row` on, which may lie within a sequence."""
        self._module.result()
        ends = metadata.new_tokens.cumsum()
        first, self._rows = int(ends.searchsorted(first_row, "right")), slice(first_row, int(ends[-1]))
        rows, lengths = np.concatenate([[0], ends[first:] - first_row]).astype(np.int32), metadata.lengths[first:]
        self._prefill.plan(
            pinned(rows), pinned(metadata.page_starts[first:]), metadata.pages,
            pinned((lengths - 1) % self._shape[-1] + 1), *self._shape,
            causal=True, seq_lens=pinned(lengths), max_token_per_sequence=int(np.diff(rows).max()), **self._options,
        )  # fmt: skip

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        queries, out = queries[self._rows], out[self._rows]
        totals = None if view.sinks is None else view.sinks.new_empty(out.shape[:2])
        self._prefill.run(
            queries, cache.unbind(), out=out, k_scale=view.key_scale, v_scale=view.value_scale,
            lse=totals, return_lse=totals is not None,
        )  # fmt: skip
        if view.sinks is not None and totals is not None:
            apply_sinks(out, totals, view.sinks)


def module_for(shape: AttentionShape, platform: Platform) -> Future[None]:
    return prefill_module(
        shape.dtype, shape.cache_dtype, shape.width, bool(shape.window), bool(shape.softcap), platform
    )


def pinned(values: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(values).pin_memory()
