"""Chooses the sampling kernels for a device."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.kernels.sampling import reference
from loramux.kernels.sampling.operands import Adjustments, Drawn, RowSettings


class SamplingKernels(NamedTuple):
    """`reference` says what each does."""

    adjust: Callable[[Tensor, RowSettings, Adjustments], Tensor] = reference.adjust
    sample: Callable[[Tensor, Tensor, RowSettings, Tensor], Drawn] = reference.sample
    normalizers: Callable[[Tensor], Tensor] = reference.normalizers


@cache
def select_sampling(device: torch.device) -> SamplingKernels:
    if device.type == "cpu":
        return SamplingKernels()
    from loramux.kernels.sampling import fused  # needs the `cuda` extra

    return SamplingKernels(fused.adjust, fused.sample, fused.normalizers)
