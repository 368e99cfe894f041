"""Pooling on the device: sums or scores of each prompt's rows in a step. `app/engine/pooling.py` joins the steps."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import Pooling
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.segments import HiddenStates
from loramux.app.engine.scheduler.interface import PromptRows
from loramux.app.engine.transfer import download, upload
from loramux.kernels.gemm.dense import in_blocks
from loramux.kernels.lora.table import ALIGNMENT
from loramux.lora.score_head import BLOCK, MAX_LABELS, SCORE, gather_rows, row_width, score

GRAIN = 2.0**-24  # multiples of it add up exactly in float64, so a sum does not depend on a prompt's chunks
Integers = NDArray[np.int64]


class Pooler:
    """Launches what a step's pooled rows ask for. The launches do not grow with the prompts or their adapters."""

    def __init__(self, runner: ModelRunner, deterministic: bool) -> None:
        self._runner, self._deterministic = runner, deterministic

    def pool(self, hidden: HiddenStates, parts: list[PromptRows]) -> list[Tensor]:
        """A vector for each part, on the host once the step is done."""
        asked = map(_asked, parts)
        ways = [self._scores if each.score_head else self._logits if each.logits_of else self._sums for each in asked]
        results = {}
        for way in dict.fromkeys(ways):
            own = [part for part, its in zip(parts, ways, strict=True) if its == way]
            results[way] = way(hidden.select([row for part in own for row in part.rows]), own)
        return [next(results[way]) for way in ways]

    def warm(self) -> None:
        """Its largest sum is that of a whole step, so that the memory plan measures no more and no less."""
        runner = self._runner
        for counts in ([1], [1, 2], [1, 40, runner.settings.max_step_tokens], [2] * 200):
            normed = torch.ones(sum(counts), runner.config.hidden, dtype=runner.dtype, device=runner.device)
            sum_rows(normed, counts)
            arena = normed.new_zeros(4 * row_width(runner.config.hidden), dtype=torch.uint8)  # a head of one label
            score_rows(arena, normed, *np.array([(0, 1, count) for count in counts]).T)

    def _sums(self, hidden: HiddenStates, parts: list[PromptRows]) -> Iterator[Tensor]:
        return iter(download(sum_rows(self._runner.normed(hidden), [len(part.rows) for part in parts])).unbind())

    def _logits(self, hidden: HiddenStates, parts: list[PromptRows]) -> Iterator[Tensor]:
        """Each part has one row."""
        logits, tokens = self._runner.logits(hidden), [_asked(part).logits_of for part in parts]
        picks = [row * logits.shape[1] + id for row, ids in enumerate(tokens) for id in ids]
        picked = logits.flatten().index_select(0, upload(np.array(picks), logits.device))
        return iter(download(picked.float()).split_with_sizes(list(map(len, tokens))))

    def _scores(self, hidden: HiddenStates, parts: list[PromptRows]) -> Iterator[Tensor]:
        pool, normed = self._runner.pool, self._runner.normed(hidden)
        residents = [pool[part.sequence.key or ""] for part in parts]
        heads = [(each.offset + each.layout.score_head[0], each.layout.score_head[1]) for each in residents]
        (offsets, labels), counts = np.array(heads).T, np.array([len(part.rows) for part in parts])
        if self._deterministic:
            own = zip(residents, normed.split_with_sizes(counts.tolist()), strict=True)
            pieces = [_score_alone(each.adapter.extras[SCORE], rows) for each, rows in own]
        else:
            groups = list(_groups(heads))
            rows = normed.split_with_sizes([int(counts[group].sum()) for group in groups])
            pieces = [
                score_rows(pool.arena, own_rows, offsets[group], labels[group], counts[group])
                for group, own_rows in zip(groups, rows, strict=True)
            ]
        scores = torch.cat(pieces) if pieces[1:] else pieces[0]
        return iter(download(scores).split_with_sizes((counts * labels).tolist()))


def _asked(part: PromptRows) -> Pooling:
    assert part.sequence.pooling
    return part.sequence.pooling.asked


def sum_rows(normed: Tensor, counts: list[int]) -> Tensor:
    """[prompts, hidden] float64. normed [rows, hidden] has so many rows of each prompt in turn."""
    grains = normed.to(torch.float64, copy=True).div_(GRAIN).round_()
    if len(counts) < len(normed):
        grains = torch.stack([rows.sum(0) for rows in grains.split_with_sizes(counts)])
    return grains.mul_(GRAIN)


def score_rows(arena: Tensor, normed: Tensor, offsets: Integers, labels: Integers, counts: Integers) -> Tensor:
    """Each row's scores by its own prompt's head, end to end in float32.

    For each prompt in turn, normed [rows, hidden] has so many rows, and its head is at that offset of the arena and
    has so many labels. All the heads are gathered into one matrix, and a row keeps only its own columns of the GEMM.
    """
    hidden = normed.shape[1]
    distinct, first, which = np.unique(offsets, return_index=True, return_inverse=True)
    widths = labels[first]
    blocks = _runs(distinct // ALIGNMENT, widths * row_width(hidden) // BLOCK)
    columns = np.repeat((widths.cumsum() - widths)[which], counts)  # where each row's own start
    picks = _runs(np.arange(len(normed)) * widths.sum() + columns, np.repeat(labels, counts))
    indices = upload(np.concatenate([blocks, picks], dtype=np.int32), normed.device)
    scores = score(gather_rows(arena, indices[: len(blocks)], hidden), normed)
    return scores.flatten().index_select(0, indices[len(blocks) :])


def _runs(starts: Integers, lengths: Integers) -> Integers:
    """range(start, start + length) for each, end to end."""
    runs: Integers = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
    return runs


def _groups(heads: list[tuple[int, int]]) -> Iterator[slice]:
    """Runs of prompts whose distinct heads have at most MAX_LABELS labels, which bounds a GEMM's memory."""
    start, seen, total = 0, set[int](), 0
    for n, (offset, labels) in enumerate(heads):
        if offset not in seen:
            if total + labels > MAX_LABELS:
                yield slice(start, n)
                start, seen, total = n, set(), 0
            seen.add(offset)
            total += labels
    yield slice(start, len(heads))


def _score_alone(head: Tensor, normed: Tensor) -> Tensor:
    """For --deterministic: in GEMMs whose shapes depend on neither the batch nor the prompt's chunks."""
    if normed.is_cuda:
        return in_blocks(partial(score, head), normed).flatten()
    return torch.cat([score(head, row.clone()) for row in normed.split(1)]).flatten()
