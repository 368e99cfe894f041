"""Score heads on the device: the linear layer that a classifier or a reward model has in place of the LM head.

A head is one entry of `Adapter.extras`. It is float32 and [labels, row_width(hidden)]: each label's weights, its
bias, and zeros. So each row is a whole number of the arena's blocks, and one gather fetches any adapters' heads.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.lora.table import ALIGNMENT

SCORE = "score"  # its name in transformers, and in `Adapter.extras`
MAX_LABELS = 4096
BLOCK = ALIGNMENT // torch.float32.itemsize  # values


def row_width(hidden: int) -> int:
    return -(-(hidden + 1) // BLOCK) * BLOCK


def head_rows(weight: Tensor, bias: Tensor | None) -> Tensor:
    """The entry for weight [labels, hidden] and bias [labels]."""
    hidden = weight.shape[1]
    rows = functional.pad(weight.float(), (0, row_width(hidden) - hidden))
    if bias is not None:
        rows[:, hidden] = bias
    return rows


def gather_rows(arena: Tensor, blocks: Tensor, hidden: int) -> Tensor:
    """[labels, row_width(hidden)], from the arena's blocks of ALIGNMENT bytes with those numbers."""
    whole = arena[: len(arena) // ALIGNMENT * ALIGNMENT].view(torch.float32).view(-1, BLOCK)
    return whole.index_select(0, blocks).view(-1, row_width(hidden))


def score(rows: Tensor, normed: Tensor) -> Tensor:
    """[tokens, labels] float32: each of `rows` on each token of normed [tokens, hidden]."""
    hidden = normed.shape[1]
    return functional.linear(normed.float(), rows[:, :hidden]).add_(rows[:, hidden])
