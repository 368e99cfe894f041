"""Random quantized weights."""

import math
from typing import get_args

import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, FP8, normal
from loramux.kernels.elementwise.reference import quantize
from loramux.kernels.gemm import packing
from loramux.kernels.gemm.packing import Code, Packed
from loramux.kernels.gemm.reference import quantize_int8
from loramux.kernels.moe.operands import Stack
from loramux.kernels.operands import FP8_BLOCK

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 128
PACKED: dict[str, Code] = {f"packed {code}": code for code in get_args(Code)}
FORMS = ["16 bits", "fp8", "block fp8", "int8", *PACKED]  # as `Stack.code` names them


def random_weight(code: Code, group: int, outputs: int, inputs: int) -> tuple[Packed, Tensor]:
    """A packed weight on the device, and its values."""
    torch.manual_seed(inputs)
    with DEVICE:
        groups, limit = torch.arange(inputs) // group, 16 if code.endswith("4") else 256
        codes = torch.randint(limit, (outputs, inputs), dtype=torch.uint8)
        scales = (torch.randn(outputs, -(-inputs // group)) / limit / 16).half()
        if code == "fp4":
            scales = (scales.abs() * 2000).to(FP8)
            values = FP4.to(DEVICE)[codes.long()] * scales.float()[:, groups] / 512
            return packing.pack_fp4(codes, scales, torch.tensor(1 / 512)), values
        if code == "mxfp4":
            exponents = torch.randint(115, 122, scales.shape, dtype=torch.uint8)
            exponents[0, 0] = 131
            values = FP4.to(DEVICE)[codes.long()] * torch.exp2(exponents - 127.0)[:, groups]
            return packing.pack_mxfp4(codes, exponents), values
        if code in packing.TABLES:
            exact = torch.randn(scales.shape) / 16  # with all of a float32's bits
            values = packing.table_of(code, DEVICE)[codes.long()] * exact[:, groups]
            return packing.pack(code, codes, exact, group), values
        if code == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # not a number
            return packing.pack(code, codes, scales, group), codes.view(FP8).float() * scales[:, groups]
        zeros = torch.randint(limit, scales.shape, dtype=torch.uint8)
        return packing.pack(code, codes, scales, group, zeros), (codes.float() - zeros[:, groups]) * scales[:, groups]


def random_blocks(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """A weight in block FP8 on the device, and its scales."""
    scales = torch.rand(outputs // FP8_BLOCK, inputs // FP8_BLOCK, device=DEVICE) * 2 * inputs**-0.5
    return normal(outputs, inputs).to(FP8), scales


def random_stack(form: str, experts: int, outputs: int, inputs: int, dtype: torch.dtype) -> Stack:
    """Its GEMM with normal inputs has values of about 1. "shuffled" is 4-bit, with an order for each expert."""
    rows, size = experts * outputs, inputs**-0.5
    if form == "shuffled":
        orders = torch.rand(experts, inputs).argsort().int()
        return random_stack("packed int4", experts, outputs, inputs, dtype)._replace(orders=orders)
    if form in PACKED:
        return Stack(_scaled_weight(PACKED[form], rows, inputs, size), outputs)
    values = torch.randn(rows, inputs, dtype=dtype)
    if form == "16 bits":
        return Stack(values * size, outputs)
    if form == "block fp8":
        return Stack(values.to(FP8), outputs, (0.25 + 1.5 * torch.rand(rows // FP8_BLOCK, inputs // FP8_BLOCK)) * size)
    rounded, scales = quantize(values * size) if form == "fp8" else quantize_int8(values * size)
    return Stack(rounded, outputs, scales)


def _scaled_weight(code: Code, rows: int, inputs: int, size: float) -> Packed:
    """Whose values are about so large."""
    scales = (1 + torch.rand(rows, -(-inputs // GROUP))).bfloat16()
    if code == "fp8":
        return packing.pack(code, torch.randn(rows, inputs).to(FP8).view(torch.uint8), scales * size / 1.5, GROUP)
    limit = 256 if code == "int8" else 16
    codes = torch.randint(limit, (rows, inputs), dtype=torch.uint8)
    if code == "mxfp4":
        exponents = torch.randint(2, (rows, -(-inputs // 32)), dtype=torch.uint8) + (125 + round(math.log2(size)))
        return packing.pack_mxfp4(codes, exponents)
    if code == "fp4":
        return packing.pack_fp4(codes, (1 + torch.rand(rows, inputs // 16)).to(FP8), torch.tensor(size / 4))
    if code in packing.TABLES:
        return packing.pack(code, codes, scales * size, GROUP)
    return packing.pack(code, codes, scales * (2 * size / limit), GROUP, limit // 2)
