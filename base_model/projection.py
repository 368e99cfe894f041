"""A site with its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.norms import norm_weight
from loramux.base_model.sites import Site
from loramux.base_model.weights import BlockFp8, Dense, Fp8, Int8, Weight, stack, weight_only
from loramux.kernels.dense import DenseProduct, dense_product
from loramux.kernels.operands import FP8_BLOCK, Input, Norm
from loramux.kernels.packing import Packed
from loramux.kernels.select import Kernels, has_fp8_units, quantized_products, select_kernels


@dataclass(frozen=True)
class Projection:
    site: Site
    weight: Fp8 | DenseProduct  # or the product with any other form, which takes its input in 16 bits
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


def load_norm(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device, width: int = 0) -> Norm:
    """Of the hidden state, unless a width is given."""
    weight = norm_weight(checkpoint, module, width or checkpoint.config.hidden)
    return Norm(weight.to(device, dtype), checkpoint.config.norm_eps)


def load_projection(
    checkpoint: Checkpoint, site: Site, dtype: torch.dtype, device: torch.device, ordered: bool
) -> Projection:
    modules = [part.module for part in site.slices]
    weights = stack([part for module in modules for part in usable_parts(checkpoint, module, dtype, device)])
    bias = torch.cat([checkpoint.tensor(f"{m}.bias") for m in modules]).to(device, dtype) if site.has_bias else None
    norm = load_norm(checkpoint, site.norm, dtype, device, site.inputs) if site.norm else None
    if len(weights) == 1:
        [weight] = weights
        product = weight if isinstance(weight, Fp8) else _product(weight, bias, device, ordered)
        return Projection(site, product, bias, norm, dtype)
    widths = [weight.shape[0] if isinstance(weight, Packed) else len(weight.values) for weight in weights]
    biases = [None] * len(weights) if bias is None else [share.clone() for share in bias.split(widths)]
    products = [_product(weight, share, device, ordered) for weight, share in zip(weights, biases, strict=True)]
    return Projection(site, lambda x: torch.cat([product(x) for product in products], 1), bias, norm, dtype)


def usable_parts(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> list[Weight]:
    """Runs of a module's rows, in the form that the device multiplies."""
    parts = [_usable(block, dtype, device) for block in checkpoint.blocks(module, device)]
    whole = _whole_blocks(checkpoint, module, parts) if has_fp8_units(device) else None
    return [whole] if whole else parts


def _whole_blocks(checkpoint: Checkpoint, module: str, parts: list[Weight]) -> BlockFp8 | None:
    """Block FP8 is read as weight-only, which it stays unless the device holds only whole blocks."""
    packed = [part for part in parts if isinstance(part, Packed) and part.code == "fp8" and part.order is None]
    if not packed or packed[0].inputs % FP8_BLOCK or sum(part.shape[0] for part in packed) % FP8_BLOCK:
        return None
    if not checkpoint.rounds_in_blocks(module, FP8_BLOCK):
        return None
    scales = torch.cat([part.scales.T for part in packed])[::FP8_BLOCK].contiguous()
    return BlockFp8(torch.cat([part.codes() for part in packed]).view(torch.float8_e4m3fn), scales.view(torch.float32))


def _usable(weight: Weight, dtype: torch.dtype, device: torch.device) -> Weight:
    if isinstance(weight, Dense):
        return Dense(weight.values.to(dtype))
    return weight_only(weight) if isinstance(weight, Fp8) and not has_fp8_units(device) else weight


def _product(weight: Weight, bias: Tensor | None, device: torch.device, ordered: bool) -> DenseProduct:
    if isinstance(weight, Dense):
        return dense_product(weight.values, bias, ordered)
    if isinstance(weight, Fp8):  # beside other forms in one site
        kernels = select_kernels(device, ordered)
        return lambda x: kernels.fp8_product(kernels.quantize(x), weight.values, weight.scales, bias, x.dtype)
    products = quantized_products(device, ordered)
    if isinstance(weight, Int8):
        return lambda x: products.int8(x, weight.values, weight.scales, bias)
    if isinstance(weight, BlockFp8):
        return lambda x: products.blocks(x, weight.values, weight.scales, bias)
    return lambda x: products.packed(x, weight, bias)
