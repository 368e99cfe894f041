"""A site with its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.sites import Site
from loramux.base_model.weights import Fp8, stack
from loramux.kernels.dense import DenseProduct, dense_product
from loramux.kernels.operands import Input, Norm
from loramux.kernels.select import Kernels


@dataclass(frozen=True)
class Projection:
    site: Site
    weight: Fp8 | DenseProduct
    bias: Tensor | None
    norm: Norm | None  # of its input
    dtype: torch.dtype

    @property
    def fp8(self) -> bool:
        """Whether it takes its input in FP8."""
        return isinstance(self.weight, Fp8)

    def multiply(self, x: Input, kernels: Kernels) -> Tensor:
        if isinstance(self.weight, Fp8):
            return kernels.fp8_product(x, self.weight.values, self.weight.scales, self.bias, self.dtype)
        return self.weight(x.values)


def load_norm(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> Norm:
    return Norm(checkpoint.tensor(f"{module}.weight").to(device, dtype, copy=True), checkpoint.config.norm_eps)


def load_projection(checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device) -> Projection:
    modules = [part.module for part in site.slices]
    weight = stack([checkpoint.load(module, device) for module in modules], dtype)
    bias = torch.cat([checkpoint.tensor(f"{m}.bias") for m in modules]).to(device, dtype) if site.has_bias else None
    norm = load_norm(checkpoint, site.norm, dtype, device) if site.norm else None
    return Projection(
        site, weight if isinstance(weight, Fp8) else dense_product(weight.values, bias), bias, norm, dtype
    )
