"""The forms that a projection's weight takes in memory. Each is [outputs, inputs]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loramux.kernels import reference


@dataclass(frozen=True)
class Dense:
    values: Tensor

    def dequantized(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class Fp8:
    """Multiplied with inputs that are rounded to FP8 too, with a scale for each token."""

    values: Tensor
    scales: Tensor  # [outputs] float32

    def dequantized(self) -> Tensor:
        return self.values.float() * self.scales[:, None]


Weight = Dense | Fp8


def to_fp8(weight: Dense) -> Fp8:
    values, scales = reference.quantize(weight.values)
    assert scales is not None
    return Fp8(values, scales)


def stack(parts: list[Weight], dtype: torch.dtype) -> Weight:
    """The weight whose outputs are those of the parts, side by side."""
    quantized = [part for part in parts if isinstance(part, Fp8)]
    if len(quantized) == len(parts):
        return Fp8(torch.cat([part.values for part in parts]), torch.cat([part.scales for part in quantized]))
    return Dense(torch.cat([(p.values if isinstance(p, Dense) else p.dequantized()).to(dtype) for p in parts]))
