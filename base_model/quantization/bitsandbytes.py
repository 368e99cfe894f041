"""bitsandbytes' 4-bit weights, NF4 and FP4.

A weight is flattened, and cut into blocks that may run across its rows. Each block has a scale, its `absmax`, and each
byte holds two codes, the first in its high half. Double quantization stores the scales in 8 bits, in blocks too.
"""

import math
from dataclasses import replace
from typing import Literal

import msgspec
import torch
from torch import Tensor

from loramux.base_model.config import ModelRejected
from loramux.base_model.quantization.config import SMALLEST_GROUP
from loramux.base_model.quantization.stored import RowReader, StoredModule, to_device
from loramux.base_model.quantization.weights import Dense, Weight, WeightOnly
from loramux.kernels.gemm.packing import TABLES, Code, pack, table_of

STATE = "weight.quant_state.bitsandbytes__"
CODES: dict[str, Code] = {"nf4": "nf4", "fp4": "bnb_fp4"}


class _State(msgspec.Struct):
    """What bitsandbytes keeps of a weight as JSON, in a tensor of bytes."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: int
    shape: list[int]
    nested_blocksize: int | None = None
    nested_offset: float = 0.0


def state_name(stored: StoredModule) -> str | None:
    """Of the tensor that marks a module as bitsandbytes'. The weight itself may pose as any type."""
    return next((STATE + kind for kind in CODES if stored.has(STATE + kind)), None)


def read_bitsandbytes(stored: StoredModule, name: str) -> RowReader:
    """A stack of experts is one flat weight too."""
    whole, size = replace(stored, experts=0), stored.outputs * stored.inputs
    if stored.experts and stored.transposed:
        raise ModelRejected(
            f"{stored.stored_module} in {stored.files.folder} is quantized by bitsandbytes along its outputs, which "
            "cannot be served. Serve the model in MXFP4, or a copy with a module for each expert."
        )
    state = _read_state(whole, name, [stored.experts] * bool(stored.experts) + [stored.outputs, stored.inputs])
    code, total, block = CODES[state.quant_type], math.prod(state.shape), state.blocksize
    table = whole.peek("weight.quant_map").float().flatten()
    if len(table) != len(TABLES[code]) or not table.allclose(table_of(code, table.device), rtol=2**-7):
        whole.refuse("weight.quant_map", f"does not hold the values of {state.quant_type}")
    storage = whole.peek("weight")
    if storage.numel() != -(-total // (2 * storage.itemsize)):
        whole.refuse("weight", f"has {storage.nbytes} bytes, and {total} weights take {-(-total // 2)}")
    pairs, start = storage.flatten().view(torch.uint8), stored.expert * size if stored.experts else 0
    blocks = slice(start // block, -(-(start + size) // block))
    absmax = _read_absmax(whole, state, -(-total // block), blocks)

    def convert(rows: slice) -> Weight:
        first, end = start + rows.start * stored.inputs, start + min(rows.stop, stored.outputs) * stored.inputs
        own = to_device(pairs[first // 2 : -(-end // 2)], stored.device)
        codes = torch.stack([own >> 4, own & 15], 1).flatten()[first % 2 :][: end - first].view(-1, stored.inputs)
        scales = scales_of_groups(absmax, block, first - blocks.start * block, *codes.shape)
        return looked_up(code, codes[:: rows.step], scales[:: rows.step])

    return convert


def _read_state(stored: StoredModule, name: str, shape: list[int]) -> _State:
    try:
        state = msgspec.json.decode(stored.peek(name).flatten().view(torch.uint8).numpy().tobytes(), type=_State)
    except msgspec.DecodeError as error:
        stored.refuse(name, f"cannot be read: {error}")
    if state.shape != shape:
        stored.refuse(name, f"describes a weight of {state.shape}, but config.json makes it {shape}")
    for size in state.blocksize, state.nested_blocksize:
        if size is not None and (size < 1 or size & (size - 1)):
            stored.refuse(name, f"has blocks of {size}, which is no power of two")
    return state


def _read_absmax(stored: StoredModule, state: _State, count: int, blocks: slice) -> Tensor:
    """In float32, of some of the weight's `count` blocks."""
    if state.nested_blocksize is None:
        floats = torch.float32, torch.float16, torch.bfloat16
        return stored.by_rows("weight.absmax", (count,), *floats)(blocks).float()
    codes = stored.by_rows("weight.absmax", (count,), torch.uint8)(blocks)
    table = stored.load("weight.nested_quant_map", (256,)).float()
    outer = stored.load("weight.nested_absmax", (-(-count // state.nested_blocksize),)).float()
    owners = torch.arange(blocks.start, blocks.stop, device=stored.device) // state.nested_blocksize
    return table[codes.long()] * outer[owners] + state.nested_offset


def scales_of_groups(absmax: Tensor, block: int, first: int, outputs: int, inputs: int) -> Tensor:
    """[outputs, groups] for rows that begin at the flat weight's `first` value. No group leaves a row or a block."""
    starts = torch.arange(first, first + outputs * inputs, math.gcd(block, inputs), device=absmax.device)
    return absmax[starts // block].view(outputs, -1)


def looked_up(code: Code, codes: Tensor, scales: Tensor) -> Weight:
    """Packed, unless its groups are too short for the kernels."""
    group = codes.shape[1] // scales.shape[1]
    if group >= SMALLEST_GROUP:
        return WeightOnly(pack(code, codes, scales, group))
    return Dense(table_of(code, codes.device)[codes.long()] * scales.repeat_interleave(group, 1))
