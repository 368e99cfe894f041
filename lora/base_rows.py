"""A base weight a few rows at a time, so that no float32 copy of the whole is ever made."""

from collections.abc import Iterator

from torch import Tensor

from loramux.base_model.checkpoint import CPU, Checkpoint
from loramux.base_model.weights import Dense, Fp8

BLOCK_VALUES = 1 << 19


def base_rows(checkpoint: Checkpoint, module: str) -> Iterator[Tensor]:
    """`Checkpoint.weight(module)` in consecutive blocks of [rows, inputs]."""
    weight = checkpoint.load(module, CPU)
    outputs, inputs = weight.values.shape
    step = max(1, BLOCK_VALUES // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        values = weight.values[rows]
        yield (Fp8(values, weight.scales[rows]) if isinstance(weight, Fp8) else Dense(values)).dequantized()
