"""Logprobs, from the device to the messages that carry them."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.app.common.messages import Logprob
from loramux.app.engine.transfer import download
from loramux.kernels.sampling import reference as sampling

IMPOSSIBLE = -9999.0  # stands for -inf, which JSON cannot carry


class LogprobTensors(NamedTuple):
    """The logprobs of some rows, as host tensors to be read once their step has finished."""

    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, most alternatives]
    top_ids: Tensor
    counts: list[int]  # alternatives that each row asked for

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
        return logprobs


def compute_logprobs(logits: Tensor, tokens: Tensor, counts: list[int], deterministic: bool = False) -> LogprobTensors:
    """logits [rows, width], tokens [rows] int64. A token past the width is impossible."""
    logprobs = sampling.log_softmax(logits) if deterministic else logits.log_softmax(1, dtype=torch.float32)
    width = logprobs.shape[1]
    most = min(max(counts), width)
    chosen = logprobs.gather(1, tokens.clamp(max=width - 1)[:, None])[:, 0].masked_fill_(tokens >= width, -torch.inf)
    values, ids = sampling.likeliest(logprobs, most) if deterministic and most else logprobs.topk(most)
    return LogprobTensors(download(chosen), download(values), download(ids), counts)
