"""Dequantizes the checkpoints that transformers runs only through other packages' kernels, which have no float32."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in its word of each of eight outputs
PACKING = {"qweight", "qzeros", "scales", "g_idx", "weight_scale", "weight_scale_2", "weight_scale_inv", "input_scale"}


def dequantized_tensors(files: Iterable[Path], quantization: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """The state dict of a checkpoint in GPTQ, AWQ, FP8 with one scale for a tensor or a row, or ModelOpt's NVFP4."""
    modules: dict[str, dict[str, Tensor]] = {}
    for file in files:
        for key, tensor in load_file(file).items():
            module, _, name = key.rpartition(".")
            modules.setdefault(module, {})[name] = tensor
    state: dict[str, Tensor] = {}
    for module, parts in modules.items():
        if "qweight" in parts:
            parts["weight"] = (awq(parts) if quantization["quant_method"] == "awq" else gptq(parts, quantization)).to(
                dtype
            )
        elif parts.keys() & {"weight_scale", "weight_scale_inv"}:
            parts["weight"] = scaled(parts).to(dtype)
        state |= {f"{module}.{name}": tensor for name, tensor in parts.items() if name not in PACKING}
    return state


def fields(words: Tensor, bits: int) -> Tensor:
    """[rows, words] to [rows, words, fields], lowest bits first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=torch.int32)
    return (words[..., None] >> shifts) & ((1 << bits) - 1)


def gptq(parts: dict[str, Tensor], quantization: dict[str, Any]) -> Tensor:
    scales = parts["scales"].float()  # [groups, outputs]
    bits = 32 * parts["qzeros"].shape[1] // scales.shape[1]
    codes, zeros = fields(parts["qweight"].T, bits).flatten(1).T, fields(parts["qzeros"], bits).flatten(1)
    if (quantization.get("checkpoint_format") or quantization.get("format")) != "gptq_v2":
        zeros = (zeros + 1) % 2**bits
    groups = parts.get("g_idx", torch.arange(len(codes)) // -(-len(codes) // len(scales))).long()
    return ((codes - zeros[groups]) * scales[groups]).T.contiguous()


def awq(parts: dict[str, Tensor]) -> Tensor:
    codes, zeros = (fields(parts[name], 4)[..., AWQ_ORDER].flatten(1) for name in ("qweight", "qzeros"))
    groups = torch.arange(len(codes)) // (len(codes) // len(zeros))
    return ((codes - zeros[groups]) * parts["scales"].float()[groups]).T.contiguous()


def scaled(parts: dict[str, Tensor]) -> Tensor:
    weight, scale = parts["weight"], parts.get("weight_scale", parts.get("weight_scale_inv"))
    assert scale is not None
    if weight.dtype != torch.uint8:
        return weight.float() * scale.float().reshape(-1, 1)
    values = FP4[fields(weight, 4).flatten(1)]
    return values * scale.float().repeat_interleave(16, 1) * parts["weight_scale_2"]
