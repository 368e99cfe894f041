"""The FP8 GEMM (W8A8) on the GPU: sgl-kernel's, torch's or ours, whichever is fastest for the shape.

With a scale for each token and output, cuBLAS has one size of tile, which for some shapes leaves much of the card idle.
With no scales it has many, and can win. The kernel that reads its result then applies them, unless a bias must follow.
"""

import sgl_kernel
import torch
from torch import Tensor

from loramux.kernels.gemm.fp8_decode import fp8_decode_gemm
from loramux.kernels.gemm.rescale import rescale
from loramux.kernels.operands import Input, Product, Unscaled
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.fp8_gemm import Fp8Chooser, Fp8Launch


class Fp8Gemm:
    """Chooses a kernel from the tuning table. It is called as `reference.fp8_gemm` is."""

    def __init__(self, device: torch.device) -> None:
        self._semaphores = torch.zeros(1 << 14, dtype=torch.int32, device=device)
        self._one = torch.ones((), device=device)
        self.choose = Fp8Chooser(Platform.of(device))

    def __call__(self, x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
        return self.run(self.choose(len(x.values), weight.shape), x, weight, scales, bias, dtype)

    def run(
        self, how: Fp8Launch | str, x: Input, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Product:
        assert x.scales is not None
        if isinstance(how, Fp8Launch):
            return fp8_decode_gemm(x, weight, scales, bias, dtype, self._semaphores, how)
        if how == "unscaled" and dtype == torch.bfloat16:  # such an output is too large for float16
            raw = torch._scaled_mm(x.values, weight.T, self._one, self._one, out_dtype=dtype, use_fast_accum=True)
            if bias is None:
                return Unscaled(raw, x.scales, scales)
            rescale(raw, x.scales, scales, bias)
            return raw
        if how != "sgl-kernel":
            return torch._scaled_mm(
                x.values, weight.T, x.scales[:, None], scales[None], bias, out_dtype=dtype, use_fast_accum=True
            )
        y: Tensor = sgl_kernel.fp8_scaled_mm(x.values, weight.T, x.scales, scales, dtype, bias)
        return y
