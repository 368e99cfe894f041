"""Logprobs, from the device to the messages that carry them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.app.common.messages import IMPOSSIBLE, Logprob
from loramux.app.engine.transfer import download, upload
from loramux.kernels.sampling.reference import likeliest
from loramux.kernels.sampling.select import select_sampling


class LogprobTensors(NamedTuple):
    """The logprobs of some rows, as host tensors to be read once their step has finished."""

    values: Tensor  # [rows, 1 + most alternatives]: the chosen token's, and then theirs
    top_ids: Tensor  # [rows, most alternatives]
    counts: list[int]  # alternatives that each row asked for
    named: Tensor | None = None  # those of the ids that were named, one row's after another's
    named_counts: Sequence[int] = ()

    def read(self) -> list[Logprob]:
        """Tokens that cannot be sampled are no alternatives, so a row may have fewer than it asked for.

        A row whose logits are not numbers has the logprob NaN.
        """
        chosen = self.values[:, 0].nan_to_num(torch.nan, neginf=IMPOSSIBLE).tolist()
        logprobs = []
        for logprob, ids, values, count in zip(
            chosen, self.top_ids.tolist(), self.values[:, 1:].tolist(), self.counts, strict=True
        ):
            top = [pair for pair in zip(ids[:count], values, strict=False) if pair[1] > -torch.inf]
            logprobs.append(Logprob(logprob, top))
        if self.named is not None:
            for score, named in zip(logprobs, np.split(self.named.numpy(), np.cumsum(self.named_counts)), strict=False):
                score.named = named.tobytes()
        return logprobs


def compute_logprobs(
    logits: Tensor, tokens: Tensor, counts: list[int], deterministic: bool = False, named: Sequence[list[int]] = ()
) -> LogprobTensors:
    """logits [rows, width], tokens [rows] int64. A token past the width is impossible.

    `named` has, if any row asks for that, the ids that each row is to score too.
    """
    width, normalizers = logits.shape[1], select_sampling(logits.device).normalizers(logits)
    most = min(max(counts), width)
    ids = likeliest(logits, most) if deterministic and most else logits.topk(most).indices
    rows = torch.arange(len(logits), device=logits.device)[:, None]
    scored = _logprobs_at(logits, normalizers, rows, torch.cat([tokens[:, None], ids], 1))
    found = LogprobTensors(download(scored), download(ids), counts)
    if not any(named):
        return found
    lengths, columns = list(map(len, named)), np.fromiter(chain.from_iterable(named), np.int64)
    rows, wanted = upload(np.stack([np.repeat(np.arange(len(named)), lengths), columns]), logits.device)
    scored = _logprobs_at(logits, normalizers, rows, wanted)
    return found._replace(named=download(scored), named_counts=lengths)


def _logprobs_at(logits: Tensor, normalizers: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    within, own = ids.clamp(max=logits.shape[1] - 1), normalizers[rows]
    return (logits[rows, within] - own[..., 0]).sub_(own[..., 1]).masked_fill_(ids != within, -torch.inf)
