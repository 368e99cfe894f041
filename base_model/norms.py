"""The weights of a model's norms, as the kernels multiply by them."""

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.config import ModelRejected
from loramux.base_model.sites import Site
from loramux.kernels.variant_reference import OutputNorm


def norm_weight(checkpoint: Checkpoint, module: str, width: int) -> Tensor:
    """[width] float32."""
    stored = checkpoint.tensor(f"{module}.weight")
    if stored.shape != (width,):
        raise ModelRejected(
            f"{module}.weight in {checkpoint.folder} is {list(stored.shape)}, but config.json makes it [{width}]. "
            "The two must come from the same model."
        )
    return stored.float() + checkpoint.config.family.norm_offset


def load_output_norm(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> OutputNorm:
    weight = torch.stack([norm_weight(checkpoint, *norm) for norm in site.output_norms])
    groups = tuple(width // weight.shape[1] for width in site.widths[: len(weight)])
    return OutputNorm(weight.to(device, dtype), checkpoint.config.norm_eps, groups)
