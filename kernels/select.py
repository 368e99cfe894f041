"""The base model's kernels for a device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.kernels import reference
from loramux.kernels.operands import Input, Norm, Placement


class Kernels(NamedTuple):
    quantize: Callable[[Tensor], Input]
    add_norm: Callable[[Tensor, Tensor, Norm, bool], Input]
    activate: Callable[[Tensor, bool], Input]
    rotate: Callable[[Tensor, Placement], None]
    fp8_product: Callable[[Input, Tensor, Tensor, Tensor | None, torch.dtype], Tensor]


def select_kernels(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return Kernels(
            reference.quantize, reference.add_norm, reference.activate, reference.rotate, reference.fp8_product
        )
    from loramux.kernels import products, rows  # these need the `cuda` extra

    return Kernels(rows.quantize, rows.add_norm, rows.activate, rows.rotate, products.Fp8Products(device))
