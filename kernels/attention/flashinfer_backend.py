"""The FlashInfer attention backend. Decode rows come first, on its decode kernel, and prefill rows follow.

Planning copies from pinned buffers: the caller waits for those copies before it plans again.
"""

from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.sinks import apply_sinks
from loramux.kernels.platform import Platform

WIDEST_FA3 = 256


class FlashInferAttention:
    """Paged attention through FlashInfer's batch decode and batch prefill wrappers."""

    def __init__(self, shape: AttentionShape, page_size: int, pages: Tensor, workspace: Tensor) -> None:
        """`pages` is the fixed buffer that every step's `AttentionMetadata.pages` starts."""
        self._shape = shape.heads, shape.kv_heads, shape.width, page_size
        self._options = {
            "q_data_type": shape.dtype,
            "kv_data_type": shape.cache_dtype,
            "window_left": shape.window - 1 if shape.window else -1,
            "sm_scale": shape.scale,
            "logits_soft_cap": shape.softcap,
        }
        self._pages = pages
        self._workspace = workspace
        # fa3 takes an FP8 cache only with FP8 queries. With a window, fa2 shares the decode kernel's build.
        plain = not shape.window and shape.cache_dtype == shape.dtype and shape.width <= WIDEST_FA3
        backend = "fa3" if Platform.of(pages.device).is_hopper and plain else "fa2"
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        self._free_decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend="fa2"
        )
        self._fixed_decodes: dict[int, Any] = {}
        self._decode = self._free_decode
        self._decoding = self._tokens = 0

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        decoding, new, lengths, starts, pages = metadata[:5]
        self._decoding, self._tokens = decoding, int(new.sum())
        in_last_page = (lengths - 1) % self._shape[-1] + 1
        if decoding:
            self._decode = self._fixed_decode(decoding) if fixed else self._free_decode
            self._decode.plan(
                pinned(starts[: decoding + 1]), pages, pinned(in_last_page[:decoding]), *self._shape,
                seq_lens=torch.from_numpy(lengths[:decoding]), **self._options,
            )  # fmt: skip
        if decoding < len(lengths):
            rows = np.concatenate([[0], new[decoding:].cumsum()]).astype(np.int32)
            self._prefill.plan(
                pinned(rows), pinned(starts[decoding:]), pages, pinned(in_last_page[decoding:]), *self._shape,
                causal=True, seq_lens=pinned(lengths[decoding:]), max_token_per_sequence=int(new.max()),
                **self._options,
            )  # fmt: skip

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        halves, decoding, tokens = cache.unbind(), self._decoding, self._tokens
        k, v = view.key_scale, view.value_scale
        totals = None if view.sinks is None else view.sinks.new_empty(tokens, len(view.sinks))
        for wrapper, rows in ((self._decode, slice(0, decoding)), (self._prefill, slice(decoding, tokens))):
            if rows.start < rows.stop:
                lse = None if totals is None else totals[rows]
                wrapper.run(
                    queries[rows], halves, out=out[rows], k_scale=k, v_scale=v, lse=lse, return_lse=lse is not None
                )
        if view.sinks is not None and totals is not None:
            apply_sinks(out[:tokens], totals, view.sinks)

    def _fixed_decode(self, rows: int) -> Any:
        if rows not in self._fixed_decodes:
            self._fixed_decodes[rows] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace,
                use_cuda_graph=True,
                use_tensor_cores=True,
                backend="fa2",
                paged_kv_indptr_buffer=self._pages.new_zeros(rows + 1),
                paged_kv_indices_buffer=self._pages,
                paged_kv_last_page_len_buffer=self._pages.new_zeros(rows),
            )
        return self._fixed_decodes[rows]


def pinned(values: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(values).pin_memory()
