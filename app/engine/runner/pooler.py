"""Embeddings: the mean of a prompt's last hidden states, which may come from several steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.scheduler.scheduler import PromptRows
from loramux.app.engine.transfer import download, upload

GRAIN = 2.0**-24  # multiples of it add up exactly in float64, so a sum does not depend on a prompt's chunks


class Sums(NamedTuple):
    parts: list[PromptRows]
    values: Tensor  # [parts, hidden] float64 on the host, to be read once its step has finished

    def add_to_sequences(self) -> None:
        for (sequence, _, positions), values in zip(self.parts, self.values.numpy(), strict=True):
            total = values.copy() if sequence.embedding is None else sequence.embedding + values
            if positions.stop == sequence.prompt_length:
                total = (total / (sequence.prompt_length - sequence.pooled_from)).astype(np.float32)
            sequence.embedding = total


def sum_rows(runner: ModelRunner, hidden: Tensor, parts: list[PromptRows]) -> Sums:
    """Each part's rows of `hidden`, after the final norm of its adapter, added up."""
    rows = np.concatenate([np.arange(part.row, part.row + len(part.positions)) for part in parts])
    adapters = [key for part in parts for key in part.sequence.adapters_at(part.positions)]
    normed = runner.normed(hidden.index_select(0, upload(rows, runner.device)), adapters)
    return Sums(parts, download(add_up(normed, [len(part.positions) for part in parts])))


def add_up(normed: Tensor, counts: list[int]) -> Tensor:
    grains = normed.to(torch.float64, copy=True).div_(GRAIN).round_()
    if len(counts) < len(normed):
        grains = torch.stack([rows.sum(0) for rows in grains.split_with_sizes(counts)])
    return grains.mul_(GRAIN)
