"""The MLA backend of a GPU: FlashInfer's attention over paged latents, for decode and prefill rows in one launch.

One wrapper serves every CUDA graph. Its kernel reads only the plan, which always has the same place and layout, and the
list of pages, which stays where it is. Its grid depends only on the mean number of queries to a sequence.
"""

import numpy as np
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from loramux.kernels.attention.flashinfer_backend import pinned
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape


class FlashInferMLA:
    def __init__(self, shape: AttentionShape, rank: int, page_size: int, workspace: Tensor) -> None:
        self._wrapper = BatchMLAPagedAttentionWrapper(workspace)
        self._shape, self._page_size = shape, page_size
        self._widths = [rank, shape.width - rank]

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        shape, rows = self._shape, np.concatenate([[0], metadata.new_tokens.cumsum()]).astype(np.int32)
        self._wrapper.plan(
            pinned(rows), pinned(metadata.page_starts), metadata.pages, pinned(metadata.lengths),
            shape.heads, *self._widths, self._page_size,
            causal=True, sm_scale=shape.scale, q_data_type=shape.dtype, kv_data_type=shape.cache_dtype,
        )  # fmt: skip

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        widths = self._widths
        self._wrapper.run(*queries.split_with_sizes(widths, 2), *cache[0].split_with_sizes(widths, 2), out=out)
