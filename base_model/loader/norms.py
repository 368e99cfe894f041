"""Loads the weights of RMSNorms, as the kernels multiply by them."""

import torch
from torch import Tensor

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.operands import Norm, OutputNorm


def norm_weight(checkpoint: Checkpoint, module: str, width: int) -> Tensor:
    """[width] float32."""
    return checkpoint.vector(f"{module}.weight", width) + checkpoint.config.family.offset_of(module)


def load_norm(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device, width: int = 0) -> Norm:
    """Of the hidden state, unless a width is given."""
    weight = norm_weight(checkpoint, module, width or checkpoint.config.hidden)
    return Norm(weight.to(device, dtype), checkpoint.config.norm_eps)


def load_output_norm(checkpoint: Checkpoint, spec: LinearSpec, dtype: torch.dtype, device: torch.device) -> OutputNorm:
    weight = torch.stack([norm_weight(checkpoint, *norm) for norm in spec.output_norms])
    groups = tuple(width // weight.shape[1] for width in spec.widths[: len(weight)])
    bare = sum(spec.widths[len(weight) :]) // weight.shape[1] if spec.bare_norms else 0
    eps = checkpoint.config.norm_eps / spec.output_scale**2
    return OutputNorm(weight.to(device, dtype), eps, groups, bare, spec.gated, spec.inputs)


def load_other_norms(
    checkpoint: Checkpoint, spec: LinearSpec, dtype: torch.dtype, device: torch.device
) -> list[OutputNorm]:
    """Each over a whole row."""
    eps = checkpoint.config.norm_eps
    weights = (norm_weight(checkpoint, *norm)[None].to(device, dtype) for norm in spec.other_norms)
    return [OutputNorm(weight, eps, start=spec.other_norm_start(n)) for n, weight in enumerate(weights)]
