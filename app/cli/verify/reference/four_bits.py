"""NF4 and FP4 weights, by bitsandbytes itself, which whoever trains with QLoRA has installed."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from loramux.app.common.errors import Problem

STATE = ".quant_state.bitsandbytes__"


def _functional() -> Any:
    try:
        return import_module("bitsandbytes.functional")
    except ImportError as error:
        raise Problem("not_supported", "The reference needs bitsandbytes: pip install bitsandbytes") from error


def decoded_tensors(files: Iterable[Path], dtype: torch.dtype) -> dict[str, Tensor]:
    """The state dict of a checkpoint in 4 bits."""
    functional, tensors = _functional(), {key: each for file in files for key, each in load_file(file).items()}
    if any(".gate_up_projs." in key for key in tensors):
        detail = "transformers has no gpt-oss with a module for each expert. Give --base its original in MXFP4."
        raise Problem("not_supported", detail)
    parts: dict[str, dict[str, Tensor]] = {key.partition(STATE)[0]: {} for key in tensors if STATE in key}
    for key in list(tensors):
        if (weight := key.partition(STATE)[0] if STATE in key else key.rpartition(".")[0]) in parts:
            parts[weight][key] = tensors.pop(key)
    for weight, own in parts.items():
        state = functional.QuantState.from_dict(own, "cpu")
        tensors[weight] = functional.dequantize_4bit(tensors[weight], state).to(dtype)
    return tensors


class Nf4Rounding:
    """Rounds weights as a load in 4 bits does, and keeps each one's codes for the next time."""

    def __init__(self, double_quantization: bool) -> None:
        self._functional, self._double = _functional(), double_quantization
        self._packed: dict[Tensor, tuple[Tensor, Any]] = {}

    def rounded(self, weight: Tensor, values: Tensor) -> Tensor:
        """In float32. `values` are the weight's, on the device."""
        if weight not in self._packed:
            options = {"blocksize": 64, "quant_type": "nf4", "compress_statistics": self._double}
            self._packed[weight] = self._functional.quantize_4bit(values.float(), **options)
        found: Tensor = self._functional.dequantize_4bit(*self._packed[weight])
        return found
