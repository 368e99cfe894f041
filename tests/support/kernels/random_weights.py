"""Random quantized weights."""

import torch

from loramux.kernels.gemm import packing
from tests.support.kernels.numerics import DEVICE, normal

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weight(code, group, outputs, inputs):
    """A packed weight on the device, and its values."""
    torch.manual_seed(inputs)
    with DEVICE:
        groups, limit = torch.arange(inputs) // group, 16 if code.endswith("4") else 256
        codes = torch.randint(limit, (outputs, inputs), dtype=torch.uint8)
        scales = (torch.randn(outputs, -(-inputs // group)) / limit / 16).half()
        if code == "fp4":
            scales = (scales.abs() * 2000).to(torch.float8_e4m3fn)
            values = FP4.to(DEVICE)[codes.long()] * scales.float()[:, groups] / 512
            return packing.pack_fp4(codes, scales, torch.tensor(1 / 512)), values
        if code == "mxfp4":
            exponents = torch.randint(115, 122, scales.shape, dtype=torch.uint8)
            exponents[0, 0] = 131
            values = FP4.to(DEVICE)[codes.long()] * torch.exp2(exponents - 127.0)[:, groups]
            return packing.pack_mxfp4(codes, exponents), values
        if code == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # not a number
            return packing.pack(code, codes, scales, group), codes.view(torch.float8_e4m3fn).float() * scales[:, groups]
        zeros = torch.randint(limit, scales.shape, dtype=torch.uint8)
        return packing.pack(code, codes, scales, group, zeros), (codes.float() - zeros[:, groups]) * scales[:, groups]


def random_blocks(outputs, inputs):
    scales = torch.rand(outputs // 128, inputs // 128, device=DEVICE) * 2 * inputs**-0.5
    return normal(outputs, inputs).to(torch.float8_e4m3fn), scales
