"""Passes a GEMM's output to an attention backend without a buffer of its own."""

import torch
from torch import Tensor


def borrowed(y: Tensor) -> Tensor:
    """The same memory, without keeping it. The caller keeps y until the backend has run.

    A piecewise CUDA graph holds a backend's arguments for good, so later layers could not reuse the GEMM's output.
    """
    storage = torch._C._construct_storage_from_data_pointer(y.data_ptr(), y.device, y.nbytes)
    return y.new_empty(0).set_(storage, 0, y.shape, y.stride())
