"""Integer codes packed into int32 words: GPTQ, AWQ and compressed-tensors."""

from dataclasses import replace

import torch
from torch import Tensor

from loramux.base_model.quantization.stored import RowReader, StoredModule, unpack_bits
from loramux.base_model.quantization.weights import WeightOnly
from loramux.kernels.gemm.packing import pack

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies


def read_gptq(stored: StoredModule, zeros_less_one: bool) -> RowReader:
    outputs, inputs, bits = stored.outputs, stored.inputs, stored.bits("qweight", 0)
    words = stored.load("qweight", (-(-inputs * bits // 32), outputs), torch.int32)
    group, groups = stored.group("scales", 0)
    scales = stored.load("scales", (groups, outputs)).T
    zeros = unpack_bits(stored.load("qzeros", (groups, -(-outputs * bits // 32)), torch.int32), bits, outputs).T
    zeros = (zeros + zeros_less_one) & ((1 << bits) - 1)
    order = stored.order("g_idx", group)
    return lambda rows: _pack(unpack_bits(words.T[rows], bits, inputs), bits, scales[rows], zeros[rows], group, order)


def read_awq(stored: StoredModule) -> RowReader:
    words = stored.load("qweight", (stored.inputs, stored.outputs // 8), torch.int32)
    group, groups = stored.group("scales", 0)
    scales = stored.load("scales", (groups, stored.outputs)).T
    zeros = _unpack_awq(stored.load("qzeros", (groups, stored.outputs // 8), torch.int32))

    def convert(rows: slice) -> WeightOnly:
        codes = _unpack_awq(words[:, rows.start // 8 : -(-rows.stop // 8)])[rows.start % 8 :][: rows.stop - rows.start]
        return _pack(codes, 4, scales[rows], zeros[rows], group, None)

    return convert


def _unpack_awq(words: Tensor) -> Tensor:
    nibbles: Tensor = unpack_bits(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return nibbles[:, :, AWQ_NIBBLES].flatten(1).T


def read_compressed(stored: StoredModule) -> RowReader:
    outputs, inputs, bits = stored.outputs, stored.inputs, stored.bits("weight_packed", 1)
    words = stored.by_rows("weight_packed", (outputs, -(-inputs * bits // 32)), torch.int32)
    group, groups = stored.group("weight_scale", 1)
    height = 1 if stored.peek("weight_scale").numel() == 1 else outputs
    scales = stored.load("weight_scale", (outputs, groups) if height > 1 else stored.peek("weight_scale").shape)
    scales = scales.view(height, groups).expand(outputs, groups)
    zeros = torch.full((1, 1), 1 << (bits - 1), dtype=torch.uint8, device=stored.device).expand(outputs, groups)
    if stored.has("weight_zero_point"):
        packed_zeros = stored.load("weight_zero_point", (-(-outputs * bits // 32), groups), torch.int32)
        zeros = unpack_bits(packed_zeros.T, bits, outputs).T
    order = stored.order("weight_g_idx", group)
    return lambda rows: _pack(unpack_bits(words(rows), bits, inputs), bits, scales[rows], zeros[rows], group, order)


def _pack(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, group: int, order: Tensor | None) -> WeightOnly:
    codes = codes if order is None else codes.index_select(1, order)
    return WeightOnly(replace(pack("int4" if bits == 4 else "int8", codes, scales, group, zeros), order=order))
