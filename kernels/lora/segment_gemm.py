"""FlashInfer's segmented GEMM, called with a size and a pointer for each segment.

Its public wrapper takes one rank a call and weights in one stack, so this calls the module beneath it.
"""

from typing import NamedTuple

import torch
from flashinfer.gemm.gemm_base import get_gemm_sm90_module
from torch import Tensor


class Segments(NamedTuple):
    """y = x·w for each segment. Everything is on the device, and 16-byte aligned."""

    sizes: Tensor  # [segments, 3] int32: rows, columns of y, columns of x
    pointers: Tensor  # [3, segments] int64: x, w, y
    strides: Tensor  # [3, segments] int64: of the rows of each, in elements


class SegmentGemm:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._module = get_gemm_sm90_module()
        self._workspaces = [torch.empty(size, dtype=torch.uint8, device=device) for size in (32 << 20, 1 << 20)]
        self._like = torch.empty(0, dtype=dtype, device=device)

    def __call__(self, segments: Segments, y: Tensor, transposed: bool) -> None:
        """With `transposed`, each w is stored [columns of y, columns of x]. `y` holds every segment's result."""
        self._module.cutlass_segment_gemm_sm90(
            *self._workspaces,
            segments.sizes,
            *segments.pointers,
            *segments.strides,
            y,
            self._like,
            self._like,
            transposed,
        )
