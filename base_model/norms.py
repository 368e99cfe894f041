"""The weights of a model's norms, as the kernels multiply by them."""

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.sites import Site
from loramux.kernels.variant_reference import OutputNorm


def norm_weight(checkpoint: Checkpoint, module: str, width: int) -> Tensor:
    """[width] float32."""
    return checkpoint.vector(f"{module}.weight", width) + checkpoint.config.family.offset_of(module)


def load_output_norm(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> OutputNorm:
    weight = torch.stack([norm_weight(checkpoint, *norm) for norm in site.output_norms])
    groups = tuple(width // weight.shape[1] for width in site.widths[: len(weight)])
    bare = sum(site.widths[len(weight) :]) // weight.shape[1] if site.bare_norms else 0
    eps = checkpoint.config.norm_eps / site.output_scale**2
    return OutputNorm(weight.to(device, dtype), eps, groups, bare, site.gated)


def load_other_norms(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> list[OutputNorm]:
    """Each over a whole row."""
    weights = (norm_weight(checkpoint, *norm)[None].to(device, dtype) for norm in site.other_norms)
    return [OutputNorm(weight, checkpoint.config.norm_eps, (1,)) for weight in weights]
