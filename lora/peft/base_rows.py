"""A base weight a few rows at a time, so that no float32 copy of the whole is ever made."""

from collections.abc import Iterator

from torch import Tensor

from loramux.base_model.loader.checkpoint import CPU, Checkpoint

BLOCK_VALUES = 1 << 18  # a block stays in the core's cache


def base_rows(checkpoint: Checkpoint, module: str) -> Iterator[Tensor]:
    """`Checkpoint.weight(module)` in consecutive blocks of [rows, inputs]."""
    return (block.dequantized() for block in checkpoint.blocks(module, CPU, BLOCK_VALUES))
