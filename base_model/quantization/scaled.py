"""Weights that are a small number times a scale: FP8, INT8, NVFP4 and MXFP4."""

import torch
from torch import Tensor

from loramux.base_model.quantization.stored import RowReader, StoredModule, unpack_bits
from loramux.base_model.quantization.weights import Fp8, Int8, WeightOnly
from loramux.kernels.gemm.packing import FP4_GROUP, MXFP4_GROUP, pack, pack_fp4, pack_mxfp4


def read_bytes(stored: StoredModule, rounds_inputs: bool) -> RowReader:
    """FP8 or INT8, with a scale for the tensor, for each output, or for each block."""
    values = stored.by_rows("weight", (stored.outputs, stored.inputs), torch.float8_e4m3fn, torch.int8)
    name = scales_name(stored)
    group, groups = stored.group(name, 1)
    scales, fp8 = _scales_of_outputs(stored, name, groups), stored.peek("weight").dtype != torch.int8
    if stored.has("weight_zero_point") and stored.peek("weight_zero_point").float().any():
        stored.refuse("weight_zero_point", "is not zero, and only packed integers may be asymmetric")
    if rounds_inputs and groups == 1:
        return lambda rows: (Fp8 if fp8 else Int8)(values(rows), scales[rows, 0])
    if fp8:
        return lambda rows: WeightOnly(pack("fp8", values(rows).view(torch.uint8), scales[rows], group))
    return lambda rows: WeightOnly(pack("int8", values(rows).view(torch.uint8) ^ 0x80, scales[rows], group, 0x80))


def scales_name(stored: StoredModule) -> str:
    return "weight_scale_inv" if stored.has("weight_scale_inv") else "weight_scale"  # both multiply


def _scales_of_outputs(stored: StoredModule, name: str, groups: int) -> Tensor:
    """[outputs, groups] float32."""
    scales = stored.peek(name).to(stored.device).reshape(-1, groups)
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()  # ue8m0
    height = stored.block(name, stored.outputs, len(scales))
    return scales[torch.arange(stored.outputs, device=stored.device) // height]


def read_nvfp4(stored: StoredModule) -> RowReader:
    """compressed-tensors divides by its global scale, and ModelOpt multiplies."""
    outputs, inputs, compressed = stored.outputs, stored.inputs, stored.has("weight_packed")
    pairs = stored.by_rows("weight_packed" if compressed else "weight", (outputs, inputs // 2), torch.uint8)
    scales = stored.load("weight_scale", (outputs, -(-inputs // FP4_GROUP)), torch.float8_e4m3fn)
    name = "weight_global_scale" if compressed else "weight_scale_2"
    factor = stored.load(name, (1,) if stored.peek(name).ndim else ()).float()
    factor = factor.reciprocal() if compressed else factor
    return lambda rows: WeightOnly(pack_fp4(unpack_bits(pairs(rows), 4, inputs), scales[rows], factor))


def read_mxfp4(stored: StoredModule) -> RowReader:
    """As gpt-oss has its experts: two codes to a byte, in blocks that each have a power of two."""
    groups = stored.outputs, -(-stored.inputs // MXFP4_GROUP)
    blocks = stored.load("blocks", (*groups, MXFP4_GROUP // 2), torch.uint8)
    exponents = stored.load("scales", groups, torch.uint8)
    return lambda rows: WeightOnly(pack_mxfp4(unpack_bits(blocks[rows], 4, stored.inputs), exponents[rows]))
