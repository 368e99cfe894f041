"""Products with a weight that is not quantized."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

DenseProduct = Callable[[Tensor], Tensor]


def dense_product(weight: Tensor, bias: Tensor | None = None) -> DenseProduct:
    """x [tokens, inputs] -> x @ weight.T + bias.

    On a CPU, oneDNN takes the weight laid out in advance, where torch's own float32 product lays it out again at
    every call. Torch for a Mac has no oneDNN.
    """
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return partial(functional.linear, weight=weight, bias=bias)
