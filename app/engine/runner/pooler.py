"""Pooling on the device: one vector for each prompt's rows in a step. `app/engine/pooling.py` joins the steps."""

import torch
from torch import Tensor

GRAIN = 2.0**-24  # multiples of it add up exactly in float64, so a sum does not depend on a prompt's chunks


def sum_rows(normed: Tensor, counts: list[int]) -> Tensor:
    """[prompts, hidden] float64. normed [rows, hidden] has so many rows of each prompt in turn."""
    grains = normed.to(torch.float64, copy=True).div_(GRAIN).round_()
    if len(counts) < len(normed):
        grains = torch.stack([rows.sum(0) for rows in grains.split_with_sizes(counts)])
    return grains.mul_(GRAIN)
