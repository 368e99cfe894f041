"""Paged attention from FlashInfer. Decoding rows come first, on its decode kernel, and prompt rows follow.

Planning copies from pinned buffers: the caller waits for those copies before it plans again.
"""

from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.attention_reference import CacheView, Sequences

WORKSPACE_BYTES = 384 << 20
UNSPLIT_BLOCKS = 2  # for each SM: with that many rows times KV heads, FlashInfer splits no sequence


class PagedAttention:
    """A plan holds for one window, so each window has wrappers of its own."""

    def __init__(self, queries: Tensor, cache: Tensor, pages: Tensor, windows: set[int | None], scale: float) -> None:
        """`cache` is any layer's, and `pages` the fixed buffer that every step's `Sequences.pages` starts."""
        workspace = cache.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        self._windows = {window: _Wrappers(queries, cache, pages, window, scale, workspace) for window in windows}

    def plan(self, sequences: Sequences, fixed: bool = False) -> None:
        """With `fixed`, all rows decode, and a CUDA graph of so many rows can replay the calls that follow."""
        for wrappers in self._windows.values():
            wrappers.plan(sequences, fixed)

    def __call__(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        """As `TorchAttention`. Rows past the planned ones are left alone."""
        own, halves, (_, k, v) = self._windows[view.window], cache.unbind(), view
        decoding, tokens = own.decoding, own.tokens
        if decoding:
            own.decode.run(queries[:decoding], halves, out=out[:decoding], k_scale=k, v_scale=v)
        if decoding < tokens:
            own.prefill.run(queries[decoding:tokens], halves, out=out[decoding:tokens], k_scale=k, v_scale=v)


class _UnsplitDecode:
    """For a CUDA graph of so many rows that none is split.

    In its own graph mode FlashInfer always runs the kernel that merges splits. Outside it, a plan without splits has
    the same layout every time, so all that a graph needs is that the wrapper's inputs stay where they are.
    """

    INPUTS = ("_qo_indptr_buf", "_paged_kv_indptr_buf", "_paged_kv_last_page_len_buf")

    def __init__(self, workspace: Tensor) -> None:
        self._wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        self._inputs: dict[str, Tensor] = {}
        self.run = self._wrapper.run

    def plan(self, *arguments: Any, **options: Any) -> None:
        self._wrapper.plan(*arguments, **options, disable_split_kv=True)
        for name in self.INPUTS:
            new = getattr(self._wrapper, name)
            setattr(self._wrapper, name, self._inputs.setdefault(name, new).copy_(new))


class _Wrappers:
    def __init__(
        self, queries: Tensor, cache: Tensor, pages: Tensor, window: int | None, scale: float, workspace: Tensor
    ) -> None:
        page_size, kv_heads, head_dim = cache.shape[2:]
        self._shape = queries.shape[1], kv_heads, head_dim, page_size
        self._options = {
            "q_data_type": queries.dtype,
            "kv_data_type": cache.dtype,
            "window_left": window - 1 if window else -1,
            "sm_scale": scale,
        }
        self._pages = pages
        self._workspace = workspace
        self._unsplit_blocks = UNSPLIT_BLOCKS * torch.cuda.get_device_properties(cache.device).multi_processor_count
        # fa3 takes an FP8 cache only with FP8 queries. With a window, fa2 shares the decode kernel's build.
        hopper = torch.cuda.get_device_capability(cache.device)[0] == 9
        backend = "fa3" if hopper and not window and cache.dtype == queries.dtype else "fa2"
        self.prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        self._free_decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend="fa2"
        )
        self._fixed_decodes: dict[int, Any] = {}
        self.decode = self._free_decode
        self.decoding = self.tokens = 0

    def plan(self, sequences: Sequences, fixed: bool) -> None:
        decoding, new, lengths, starts, pages, _ = sequences
        self.decoding, self.tokens = decoding, int(new.sum())
        in_last_page = (lengths - 1) % self._shape[-1] + 1
        if decoding:
            self.decode = self._fixed_decode(decoding) if fixed else self._free_decode
            self.decode.plan(
                _pinned(starts[: decoding + 1]), pages, _pinned(in_last_page[:decoding]), *self._shape,
                seq_lens=torch.from_numpy(lengths[:decoding]), **self._options,
            )  # fmt: skip
        if decoding < len(lengths):
            rows = np.concatenate([[0], new[decoding:].cumsum()]).astype(np.int32)
            self.prefill.plan(
                _pinned(rows), _pinned(starts[decoding:]), pages, _pinned(in_last_page[decoding:]), *self._shape,
                causal=True, seq_lens=_pinned(lengths[decoding:]), max_token_per_sequence=int(new.max()),
                **self._options,
            )  # fmt: skip

    def _fixed_decode(self, rows: int) -> Any:
        if rows not in self._fixed_decodes and rows * self._shape[1] >= self._unsplit_blocks:
            self._fixed_decodes[rows] = _UnsplitDecode(self._workspace)
        elif rows not in self._fixed_decodes:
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


def _pinned(values: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(values).pin_memory()
