"""A few values of each of a base's tensors, which tell it from a fine-tune that has the same embedding.

Two copies are compared as closely as their forms allow. A cast moves each value by no more than its rounding. FP8
keeps signs. Other quantizers rescale or repack a layer's weights and norms, and leave only the embedding, the last norm
and the head alone. So their packed weights are compared only with those of the same quantizer's settings.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct

from loramux.app.registry.store.base_identity import StoredTensor, reading_base, stored_tensors
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.specs.linear import EMBEDDING, FINAL_NORM, HEAD

Form = Literal["float", "fp8", "quantized"]
VALUES = 1024
ROUNDING = 1.25 / 256  # bfloat16's relative error, and float16's
SMALLEST = 2.0**-23  # twice float16's least step
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_UNQUANTIZED = {f"{module}.weight" for module in (EMBEDDING, FINAL_NORM, HEAD)}
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


class Sample(Struct, frozen=True, array_like=True):
    shape: list[int]
    values: bytes  # float32, little-endian
    only_signs: bool


class Samples(Struct, frozen=True):
    form: Form
    tensors: dict[str, Sample]
    quantizer: str = ""  # the checkpoint's quantization config
    packed: dict[str, int] = {}  # of each tensor of integers, the CRC-32 of its sampled bytes


def sample_base(folder: Path) -> Samples:
    with reading_base(folder):
        tensors = {name: t for name, t in stored_tensors(folder).items() if not _LATER_EXPERT.search(name)}
        fp8 = {name for name, tensor in tensors.items() if tensor.dtype.startswith("F8_E") and name.endswith(".weight")}
        quantization = read_config(folder).quantization
        form: Form = "fp8" if fp8 else "quantized" if quantization else "float"
        floats = {
            name for name, t in tensors.items() if t.dtype in FLOATS and (form == "float" or name in _UNQUANTIZED)
        }
        packed = {name: zlib.crc32(_middle(t)) for name, t in tensors.items() if quantization and t.dtype[0] in "IU"}
        values = {name: _sample(tensors[name]) for name in sorted(floats | fp8)}
        return Samples(form, values, json.dumps(quantization, sort_keys=True), packed)


def _middle(tensor: StoredTensor) -> bytes:
    count = min(VALUES, tensor.numel)
    return tensor.read((tensor.numel - count) // 2, count)


def _sample(tensor: StoredTensor) -> Sample:
    data = _middle(tensor)
    if tensor.dtype not in FLOATS:
        codes = np.frombuffer(data, np.uint8)
        values = np.where(codes & 0x7F, np.where(codes & 0x80, -1, 1), 0)
    elif tensor.dtype == "BF16":
        values = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(data, FLOATS[tensor.dtype])
    return Sample(tensor.shape, values.astype("<f4").tobytes(), tensor.dtype not in FLOATS)


def first_difference(one: Samples, other: Samples) -> str | None:
    """The name of a tensor that shows these to be of different models."""
    for name in sorted(one.tensors.keys() & other.tensors.keys()):
        pair = one.tensors[name], other.tensors[name]
        if pair[0].shape != pair[1].shape:
            continue
        a, b = (np.nan_to_num(np.frombuffer(sample.values, "<f4")).astype(np.float64) for sample in pair)
        if any(sample.only_signs for sample in pair):
            differs = a * b < 0
        else:
            differs = abs(a - b) > ROUNDING * np.maximum(abs(a), abs(b)) + SMALLEST
        if differs.any():
            return name
    comparable = sorted(one.packed.keys() & other.packed.keys()) if one.quantizer == other.quantizer else []
    return next((name for name in comparable if one.packed[name] != other.packed[name]), None)
