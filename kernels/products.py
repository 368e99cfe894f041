"""FP8 products on the GPU: sgl-kernel's, torch's or ours, whichever is fastest for the shape.

With a scale for each token and output, cuBLAS has one size of tile, which for some shapes leaves much of the card idle.
With no scales it has many, and can win although scaling then takes a pass of its own.
"""

import sgl_kernel
import torch
from torch import Tensor

from loramux.kernels.operands import Input
from loramux.kernels.rescaling import rescale
from loramux.kernels.thin_product import thin_product
from loramux.kernels.tuning import Product, ProductChoice, default_product, product_choices

TUNED_ON = (9, 0)
MANY_TOKENS = 128  # above it, sgl-kernel is as fast as torch at multiples of 256 tokens, and much slower between them


class Fp8Products:
    """Called as `reference.fp8_product` is."""

    def __init__(self, device: torch.device) -> None:
        self._arrivals = torch.zeros(1 << 14, dtype=torch.int32, device=device)
        self._one = torch.ones((), device=device)
        self._choices: dict[tuple[int, ...], list[ProductChoice]] = {}
        self._tuned = torch.cuda.get_device_capability(device) == TUNED_ON
        if self._tuned:
            for choice in product_choices():
                self._choices.setdefault((choice.outputs, choice.inputs), []).append(choice)

    def __call__(self, x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self.run(self.choose(len(x.values), weight.shape), x, weight, scales, bias, dtype)

    def choose(self, tokens: int, shape: tuple[int, ...]) -> Product | str:
        if not self._tuned:
            return "sgl-kernel"
        library = "torch" if tokens > MANY_TOKENS else "sgl-kernel"
        tuned = next((choice.best for choice in self._choices.get(shape, ()) if tokens <= choice.tokens), None)
        return tuned or default_product(shape[0], shape[1], tokens) or library

    def run(
        self, how: Product | str, x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        assert x.scales is not None
        if isinstance(how, Product):
            return thin_product(x, weight, scales, bias, dtype, self._arrivals, how)
        if how == "unscaled" and dtype == torch.bfloat16:  # such a product is too large for float16
            raw = torch._scaled_mm(x.values, weight.T, self._one, self._one, out_dtype=dtype, use_fast_accum=True)
            rescale(raw, x.scales, scales, bias)
            return raw
        if how != "sgl-kernel":
            return torch._scaled_mm(
                x.values, weight.T, x.scales[:, None], scales[None], bias, out_dtype=dtype, use_fast_accum=True
            )
        y: Tensor = sgl_kernel.fp8_scaled_mm(x.values, weight.T, x.scales, scales, dtype, bias)
        return y
