"""The base model's kernels for a device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.kernels import packing, reference
from loramux.kernels.operands import Input, Norm, Placement


class Kernels(NamedTuple):
    quantize: Callable[[Tensor], Input]
    add_norm: Callable[[Tensor, Tensor, Norm, bool], Input]
    activate: Callable[[Tensor, bool], Input]
    rotate: Callable[[Tensor, Placement], None]
    fp8_product: Callable[[Input, Tensor, Tensor, Tensor | None, torch.dtype], Tensor]


def select_kernels(device: torch.device, ordered: bool = False) -> Kernels:
    """With `ordered`, here and below, a GPU gives a row the same result among any others."""
    if device.type == "cpu":
        return Kernels(
            reference.quantize, reference.add_norm, reference.activate, reference.rotate, reference.fp8_product
        )
    from loramux.kernels import ordered_products, products, rows  # these need the `cuda` extra

    product = ordered_products.product if ordered else products.Fp8Products(device)
    return Kernels(rows.quantize, rows.add_norm, rows.activate, rows.rotate, product)


class QuantizedProducts(NamedTuple):
    """All take their input in 16 bits."""

    packed: Callable[[Tensor, packing.Packed, Tensor | None], Tensor]
    int8: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    blocks: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def quantized_products(device: torch.device, ordered: bool = False) -> QuantizedProducts:
    if device.type == "cpu":
        return QuantizedProducts(packing.packed_product, reference.int8_product, reference.block_product)
    from loramux.kernels import block_product, int8_product, ordered_products, splitting, weight_only  # need `cuda`

    if ordered:
        return QuantizedProducts(ordered_products.packed, ordered_products.int8, ordered_products.blocks)
    arrivals = splitting.new_arrivals(device)
    return QuantizedProducts(
        partial(weight_only.packed_product, arrivals=arrivals),
        partial(int8_product.int8_product, arrivals=arrivals),
        partial(block_product.block_product, arrivals=arrivals),
    )


def has_fp8_units(device: torch.device) -> bool:
    """A CPU imitates them."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)
