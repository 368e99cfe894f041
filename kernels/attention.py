"""Paged attention from FlashInfer. Decoding rows come first, on its decode kernel, and prompt rows follow.

Planning copies from pinned buffers: the caller waits for those copies before it plans again.
"""

from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.attention_reference import Sequences

WORKSPACE_BYTES = 384 << 20


class PagedAttention:
    def __init__(self, heads: int, cache: Tensor, pages: Tensor) -> None:
        """`cache` is any layer's, and `pages` the fixed buffer that every step's `Sequences.pages` starts."""
        page_size, kv_heads, head_dim = cache.shape[2:]
        self._shape = heads, kv_heads, head_dim, page_size
        self._types = {"q_data_type": cache.dtype, "kv_data_type": cache.dtype}
        self._pages = pages
        self._workspace = cache.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        hopper = torch.cuda.get_device_capability(cache.device)[0] == 9
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, backend="fa3" if hopper else "fa2"
        )
        self._free_decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, use_tensor_cores=True)
        self._fixed_decodes: dict[int, Any] = {}
        self._decode = self._free_decode
        self._decoding = self._tokens = 0

    def plan(self, sequences: Sequences, fixed: bool = False) -> None:
        """With `fixed`, all rows decode, and a CUDA graph of so many rows can replay the calls that follow."""
        decoding, new, lengths, starts, pages = sequences
        self._decoding, self._tokens = decoding, int(new.sum())
        in_last_page = (lengths - 1) % self._shape[-1] + 1
        if decoding:
            self._decode = self._fixed_decode(decoding) if fixed else self._free_decode
            self._decode.plan(
                _pinned(starts[: decoding + 1]), pages, _pinned(in_last_page[:decoding]), *self._shape,
                seq_lens=torch.from_numpy(lengths[:decoding]), **self._types,
            )  # fmt: skip
        if decoding < len(lengths):
            rows = np.concatenate([[0], new[decoding:].cumsum()]).astype(np.int32)
            self._prefill.plan(
                _pinned(rows), _pinned(starts[decoding:]), pages, _pinned(in_last_page[decoding:]), *self._shape,
                causal=True, seq_lens=_pinned(lengths[decoding:]), max_token_per_sequence=int(new.max()), **self._types,
            )  # fmt: skip

    def _fixed_decode(self, rows: int) -> Any:
        if rows not in self._fixed_decodes:
            self._fixed_decodes[rows] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace,
                use_cuda_graph=True,
                use_tensor_cores=True,
                paged_kv_indptr_buffer=self._pages.new_zeros(rows + 1),
                paged_kv_indices_buffer=self._pages,
                paged_kv_last_page_len_buffer=self._pages.new_zeros(rows),
            )
        return self._fixed_decodes[rows]

    def __call__(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        """As `TorchAttention`. Rows past the planned ones are left alone."""
        decoding, tokens, halves = self._decoding, self._tokens, cache.unbind()
        if decoding:
            self._decode.run(queries[:decoding], halves, out=out[:decoding])
        if decoding < tokens:
            self._prefill.run(queries[decoding:tokens], halves, out=out[decoding:tokens])


def _pinned(values: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(values).pin_memory()
