"""Cuts a quantized weight along its inputs, for a row-parallel linear layer. No value is rounded again."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from loramux.base_model.quantization.config import SMALLEST_GROUP
from loramux.base_model.quantization.weights import Unpacked, Weight, WeightOnly, whole_row
from loramux.kernels.gemm.packing import TABLES, Packed, pack, pack_fp4, pack_mxfp4


def take_columns(weight: Weight, columns: slice) -> Weight:
    if isinstance(weight, WeightOnly):
        return WeightOnly(_packed_columns(weight.packed, columns))
    assert isinstance(weight, Unpacked)
    return replace(weight, values=weight.values[:, columns].contiguous())


def _packed_columns(weight: Packed, columns: slice) -> Packed:
    start, width = columns.start, columns.stop - columns.start
    one_group = weight.group >= weight.inputs and weight.span == weight.group
    group = whole_row(width) if one_group else math.gcd(weight.group, width)
    if weight.order is not None or group < SMALLEST_GROUP:
        return _regroup(weight, start, width)
    sources = torch.arange(start, start + width, group, device=weight.words.device) // weight.group
    return _repack(weight, weight.codes()[:, columns], sources, group)


def _regroup(weight: Packed, start: int, width: int) -> Packed:
    """For inputs that lie scattered over the groups, or begin inside one.

    What each group holds of them is filled up with weights of zero, to whole groups of the smallest size. The result
    has more columns than `width`, and its order names an input for each.
    """
    device, group = weight.words.device, SMALLEST_GROUP
    inputs = (torch.arange(weight.inputs, device=device) if weight.order is None else weight.order) - start
    kept = ((inputs >= 0) & (inputs < width)).nonzero()[:, 0]
    owners = kept // weight.group
    counts = owners.bincount()
    parts = -(-counts // group)
    filling = parts * group - counts
    places = torch.arange(len(kept), device=device) + (filling.cumsum(0) - filling)[owners]
    sources = torch.repeat_interleave(parts)
    codes = _zeros(weight, sources).repeat_interleave(group, 1)
    codes[:, places] = weight.codes()[:, kept]
    order = torch.zeros(codes.shape[1], dtype=torch.int32, device=device)
    order[places] = inputs[kept].int()
    return replace(_repack(weight, codes, sources, group), order=order)


def _zeros(weight: Packed, groups: Tensor) -> Tensor:
    """[outputs, groups] uint8: the code that stands for zero."""
    if weight.code not in ("int4", "int8"):
        zero = TABLES[weight.code].index(0) if weight.code in TABLES else 0
        return weight.words.new_full((weight.shape[0], len(groups)), zero, dtype=torch.uint8)
    return (weight.scales[groups].T & 0xFF).byte()


def _repack(weight: Packed, codes: Tensor, sources: Tensor, group: int) -> Packed:
    """`sources` has, for each new group, the one of `weight` whose scale it takes."""
    if weight.code in ("fp4", "mxfp4"):
        scales = weight.scales.T.flatten().view(torch.uint8).view(len(codes), -1)[:, sources]
        if weight.factors is None:
            return pack_mxfp4(codes, scales, group)
        return replace(pack_fp4(codes, scales, weight.factors[0]), factors=weight.factors)
    bits = weight.scales[sources].T
    if weight.code == "fp8" or weight.code in TABLES:
        return pack(weight.code, codes, bits.view(torch.float32), group)
    return pack(weight.code, codes, (bits & ~0xFF).view(torch.float32), group, _zeros(weight, sources))
