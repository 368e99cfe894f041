"""A base weight a few rows at a time, so that no float32 copy of the whole is ever made."""

from collections.abc import Iterator

import torch
from torch import Tensor

from loramux.base_model.checkpoint import CPU, Checkpoint
from loramux.base_model.weights import Dense

BLOCK_VALUES = 1 << 18  # a block stays in the core's cache


def base_rows(checkpoint: Checkpoint, module: str) -> Iterator[Tensor]:
    """`Checkpoint.weight(module)` in consecutive blocks of [rows, inputs]."""
    weight = checkpoint.load(module, CPU)
    step = max(1, BLOCK_VALUES // weight.values.shape[1])
    for start in range(0, len(weight.values), step):
        values = weight.values[start : start + step]
        if isinstance(weight, Dense):
            yield values.float()
        else:
            yield _fp8_over_256(values).mul_(256 * weight.scales[start : start + step, None])


def _fp8_over_256(values: Tensor) -> Tensor:
    """torch converts FP8 one value at a time. Its bits, moved into a float16, are the same number over 256."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7)
    return bits.bitwise_and_(~0x4000).view(torch.float16).float()  # clears the sign's copy in the exponent
