"""Read one module's weight, however the checkpoint stores it, into an in-memory form."""

from typing import Any

import torch

from loramux.base_model.config import ModelRejected
from loramux.base_model.shards import Shards
from loramux.base_model.weights import Dense, Fp8, Weight

SUPPORTED = "16-bit weights, and compressed-tensors FP8 with per-channel or per-tensor scales and dynamic activations"


def check_format(quantization: dict[str, Any] | None) -> None:
    if quantization is None:
        return
    method = quantization.get("quant_method")
    if method == "bitsandbytes" or quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        raise ModelRejected(
            "This is a bitsandbytes checkpoint, which cannot be served. Serve the 16-bit original that it was made "
            "from, with --quantize fp8 to save memory: adapters trained with QLoRA load on it."
        )
    if method != "compressed-tensors":
        raise ModelRejected(f"The quantization method {method!r} is not supported. Supported: {SUPPORTED}.")
    for name, group in quantization.get("config_groups", {}).items():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        fp8 = all((side.get("type"), side.get("num_bits")) == ("float", 8) for side in (weights, inputs))
        if not (fp8 and weights.get("strategy") in ("channel", "tensor") and inputs.get("dynamic") is True):
            raise ModelRejected(f"The quantization scheme {name!r} is not supported. Supported: {SUPPORTED}.")


def read_weight(shards: Shards, module: str, device: torch.device) -> Weight:
    values = shards.load(f"{module}.weight", device)
    if values.dtype != torch.float8_e4m3fn:
        return Dense(values)
    scales = shards[f"{module}.weight_scale"].to(device, torch.float32)
    return Fp8(values, scales.flatten().expand(len(values)).contiguous())
