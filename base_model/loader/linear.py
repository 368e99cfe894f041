"""Loads a `Linear`: its slices' weights, merged into one GEMM, and its norms."""

import torch
from torch import Tensor

from loramux.base_model.linear import Linear
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.norms import load_norm, load_output_norm
from loramux.base_model.quantization.weights import BlockFp8, Matmul, Weight, WeightOnly, merge
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.operands import FP8_BLOCK, Input
from loramux.kernels.ops import Gemms, select_kernels
from loramux.kernels.platform import Platform


def load_linear(
    checkpoint: Checkpoint, spec: LinearSpec, dtype: torch.dtype, device: torch.device, gemms: Gemms
) -> Linear:
    modules = [part.module for part in spec.slices]
    weights = merge([part for module in modules for part in load_weights(checkpoint, module, dtype, device)])
    bias = torch.cat([checkpoint.tensor(f"{m}.bias") for m in modules]).to(device, dtype) if spec.has_bias else None
    norm = load_norm(checkpoint, spec.norm, dtype, device, spec.inputs) if spec.norm else None
    output_norm = load_output_norm(checkpoint, spec, dtype, device) if spec.output_norms else None
    kept = () if device.type == "cpu" and dtype == torch.float32 else tuple(weights)  # oneDNN lays those out anew
    if len(weights) > 1:
        return Linear(spec, _side_by_side(weights, bias, gemms, dtype, device), False, norm, output_norm, kept, bias)
    return Linear(spec, weights[0].matmul(gemms, bias, dtype), weights[0].fp8_input, norm, output_norm, kept, bias)


def _side_by_side(
    weights: list[Weight], bias: Tensor | None, gemms: Gemms, dtype: torch.dtype, device: torch.device
) -> Matmul:
    """For slices that are quantized differently. It takes its input in 16 bits."""
    kernels, widths = select_kernels(device), [weight.outputs for weight in weights]
    biases = [None] * len(weights) if bias is None else [share.clone() for share in bias.split(widths)]
    parts = [(each.matmul(gemms, own, dtype), each.fp8_input) for each, own in zip(weights, biases, strict=True)]

    def matmul(x: Input) -> Tensor:
        return torch.cat([kernels.scaled(part(kernels.quantize(x.values) if fp8 else x)) for part, fp8 in parts], 1)

    return matmul


def load_weights(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> list[Weight]:
    """Runs of a module's rows, in the form that the device multiplies."""
    platform = Platform.of(device)
    parts = [block.for_platform(platform, dtype) for block in checkpoint.blocks(module, device)]
    whole = _whole_blocks(checkpoint, module, parts) if platform.has_fp8 else None
    return [whole] if whole else parts


def _whole_blocks(checkpoint: Checkpoint, module: str, parts: list[Weight]) -> BlockFp8 | None:
    """Block FP8 is read as weight-only, which it stays unless the device holds only whole blocks."""
    packed = [part.packed for part in parts if isinstance(part, WeightOnly)]
    if not packed or packed[0].code != "fp8" or packed[0].order is not None:
        return None
    if packed[0].inputs % FP8_BLOCK or sum(part.outputs for part in parts) % FP8_BLOCK:
        return None
    if not checkpoint.rounds_in_blocks(module, FP8_BLOCK):
        return None
    scales = torch.cat([part.scales.T for part in packed])[::FP8_BLOCK].contiguous()
    return BlockFp8(torch.cat([part.codes() for part in packed]).view(torch.float8_e4m3fn), scales.view(torch.float32))
