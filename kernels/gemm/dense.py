"""GEMMs with a weight that is not quantized, the LM head's among them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

WIDENED_ROWS = 1024
BLOCK_ROWS = 64

DenseGemm = Callable[[Tensor], Tensor]


def dense_gemm(weight: Tensor, bias: Tensor | None = None) -> DenseGemm:
    """x [tokens, inputs] -> x @ weight.T + bias.

    On a CPU, oneDNN takes the weight laid out in advance, where torch's own float32 GEMM lays it out again at
    every call. Torch for a Mac has no oneDNN.
    """
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return partial(functional.linear, weight=weight, bias=bias)


def head_gemm(weight: Tensor, dtype: torch.dtype, batch_invariant: bool) -> DenseGemm:
    """As `dense_gemm`, with a result in the weight's dtype or in float32."""
    if batch_invariant and weight.is_cuda:
        from loramux.kernels.gemm.batch_invariant import head  # needs the `cuda` extra

        return partial(head, weight=weight, dtype=dtype)
    return dense_gemm(weight) if dtype == weight.dtype else partial(linear, weight=weight, dtype=dtype)


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """x @ weight.T, in their dtype or in float32. A CPU widens the weight, a block of rows at a time."""
    if dtype == weight.dtype:
        return functional.linear(x, weight)
    if weight.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return torch.cat([functional.linear(x.to(dtype), rows.to(dtype)) for rows in weight.split(WIDENED_ROWS)], 1)


def in_blocks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call a function of rows on BLOCK_ROWS at a time, so that the libraries beneath it never see another shape."""
    rows = len(tensors[0])
    padded = (torch.cat([x, x.new_zeros(-rows % BLOCK_ROWS, *x.shape[1:])]).split(BLOCK_ROWS) for x in tensors)
    return torch.cat([function(*block) for block in zip(*padded, strict=True)])[:rows]
