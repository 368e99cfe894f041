"""Logprobs, from the device to the messages that carry them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.app.common.messages import IMPOSSIBLE, Logprob
from loramux.app.engine.transfer import download, upload
from loramux.kernels.sampling import reference as sampling


class LogprobTensors(NamedTuple):
    """The logprobs of some rows, as host tensors to be read once their step has finished."""

    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, most alternatives]
    top_ids: Tensor
    counts: list[int]  # alternatives that each row asked for
    named: Tensor | None = None  # those of the ids that were named, one row's after another's
    named_counts: Sequence[int] = ()

    def read(self) -> list[Logprob]:
        """Tokens that cannot be sampled are no alternatives, so a row may have fewer than it asked for.

        A row whose logits are not numbers has the logprob NaN.
        """
        chosen = self.chosen.nan_to_num(torch.nan, neginf=IMPOSSIBLE).tolist()
        logprobs = []
        for logprob, ids, values, count in zip(
            chosen, self.top_ids.tolist(), self.top_values.tolist(), self.counts, strict=True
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
    logprobs = sampling.log_softmax(logits) if deterministic else logits.log_softmax(1, dtype=torch.float32)
    width = logprobs.shape[1]
    most = min(max(counts), width)
    chosen = logprobs.gather(1, tokens.clamp(max=width - 1)[:, None])[:, 0].masked_fill_(tokens >= width, -torch.inf)
    values, ids = sampling.likeliest(logprobs, most) if deterministic and most else logprobs.topk(most)
    found = LogprobTensors(download(chosen), download(values), download(ids), counts)
    if not any(named):
        return found
    lengths, columns = list(map(len, named)), np.fromiter(chain.from_iterable(named), np.int64)
    rows, wanted = upload(np.stack([np.repeat(np.arange(len(named)), lengths), columns]), logits.device)
    scored = logprobs[rows, wanted.clamp(max=width - 1)].masked_fill_(wanted >= width, -torch.inf)
    return found._replace(named=download(scored), named_counts=lengths)
