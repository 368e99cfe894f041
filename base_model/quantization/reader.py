"""Read one module's weight, however the checkpoint stores it, into an in-memory form."""

import torch

from loramux.base_model.quantization.bitsandbytes import read_bitsandbytes, state_name
from loramux.base_model.quantization.config import QuantConfig
from loramux.base_model.quantization.integers import read_awq, read_compressed, read_gptq
from loramux.base_model.quantization.scaled import read_bytes, read_mxfp4, read_nvfp4
from loramux.base_model.quantization.stored import RowReader, StoredModule
from loramux.base_model.quantization.weights import Dense

WEIGHT_NAMES = ("weight", "qweight", "weight_packed", "blocks")
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def read_module(stored: StoredModule, quant_config: QuantConfig) -> RowReader:
    if state := state_name(stored):
        if quant_config.method != "bitsandbytes":
            stored.refuse("weight", "is packed, but config.json does not name bitsandbytes")
        return read_bitsandbytes(stored, state)
    if stored.has("blocks"):
        return read_mxfp4(stored)
    if stored.transposed:
        whole = stored.load("weight", (stored.inputs, stored.outputs), *FLOATS).T
        return lambda rows: Dense(whole[rows])
    if stored.has("qweight"):
        if quant_config.method not in ("gptq", "awq"):
            stored.refuse("qweight", "is packed, but config.json names neither gptq nor awq")
        return read_awq(stored) if quant_config.method == "awq" else read_gptq(stored, quant_config.zeros_less_one)
    dtype = stored.peek("weight_packed" if stored.has("weight_packed") else "weight").dtype
    if dtype == torch.uint8:
        return read_nvfp4(stored)
    if stored.has("weight_packed"):
        return read_compressed(stored)
    if dtype not in FLOATS:
        return read_bytes(stored, quant_config.rounds_inputs(stored.stored_module))
    values = stored.by_rows("weight", (stored.outputs, stored.inputs))
    return lambda rows: Dense(values(rows))
