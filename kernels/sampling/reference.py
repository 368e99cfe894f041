"""The sampling kernels in plain torch. `fused` has the same three for a GPU: `adjust`, `sample` and `normalizers`.

`scores` are [rows, width] float32, with no NaN, and with 0 as each row's largest. Probabilities are summed as integers,
so that on any device a row's result depends neither on the other rows nor on how many columns of -inf follow its own.
"""

from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.kernels.sampling.operands import PEAK_MASS, Adjustments, Drawn, RowSettings

# SplitMix64's constants, as signed 64-bit integers.
GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
MIX_1 = 0xBF58476D1CE4E5B9 - (1 << 64)
MIX_2 = 0x94D049BB133111EB - (1 << 64)
BELOW_ONE = 1 - 2**-24
ROWS_AT_ONCE = 32  # where each logit takes several 64-bit integers

Bits = TypeVar("Bits", Tensor, NDArray[np.int64])


def adjust(logits: Tensor, rows: RowSettings, given: Adjustments) -> Tensor:
    """A float32 copy of logits [rows, width], with each row's bias, then its penalties, and then its mask."""
    x, width = logits.to(torch.float32, copy=True), logits.shape[1]
    for number, (row, own) in enumerate(zip(x, rows.host, strict=True)):
        if own["is_biased"]:
            row += given.bias[own["slot"], :width]
        if own["is_penalized"]:
            drafts, repetition = given.drafts[number], float(own["repetition_penalty"])
            seen = given.seen[own["slot"], :width] + 2 * drafts[drafts >= 0].bincount(minlength=width)
            row.copy_(torch.where(seen > 0, torch.where(row > 0, row / repetition, row * repetition), row))
            row.sub_((seen >> 1) * float(own["frequency_penalty"])).sub_((seen > 1) * float(own["presence_penalty"]))
        if own["mask"] >= 0:
            bits = given.masks[int(own["mask"]), :, None] >> torch.arange(8, dtype=torch.uint8, device=x.device)
            row.masked_fill_((bits & 1).flatten()[:width] == 0, -torch.inf)
    return x


def sample(x: Tensor, logits: Tensor, rows: RowSettings, last_tokens: Tensor) -> Drawn:
    """Draw from x [rows, width] after the temperature, top-k, top-p and min-p, in that order.

    x is `logits` itself, or what `adjust` made of them. It must be the latter if a row wants its scores, which then
    replace it there. Each token but a draft's also goes to its request slot in last_tokens [request slots] int64.
    """
    peaks, tokens = x.max(1)
    sound = peaks > -torch.inf
    drawing = np.flatnonzero(((rows.host["key"] != 0) | (rows.host["wants_scores"] != 0)) & sound.numpy())
    for start in range(0, len(drawing), ROWS_AT_ONCE):
        some = drawing[start : start + ROWS_AT_ONCE]
        scores, wanted = _scores(x[some], rows.host[some]), rows.host["wants_scores"][some] != 0
        tokens[some] = gumbel_argmax(scores, rows.device[some, 0])
        x[some[wanted]] = scores[wanted].to(x.dtype)
    outcomes = torch.stack([torch.where(sound, tokens, -1).float(), peaks.float()], 1)
    if scored := np.flatnonzero(rows.host["wants_logprob"]).tolist():
        peak, log_total = normalizers(logits[scored]).T
        outcomes[scored, 1] = logits[scored, tokens[scored]] - peak - log_total
    certain = torch.from_numpy(rows.host["is_draft"] == 0)
    last_tokens[rows.slots[certain]] = tokens[certain]
    return Drawn(tokens, outcomes)


def _scores(x: Tensor, own: NDArray[np.void]) -> Tensor:
    temperature, top_k, top_p, log_min_p = (
        torch.tensor(own[name].tolist())[:, None] for name in ("temperature", "top_k", "top_p", "log_min_p")
    )
    scores = x.float().clamp(max=torch.finfo(torch.float32).max)
    scores.sub_(scores.amax(1, keepdim=True)).div_(temperature)
    if (some := top_k[:, 0] > 0).any():
        scores[some] = keep_top_k(scores[some], top_k[some].long().clamp(max=scores.shape[1]))
    if (some := top_p[:, 0] < 1).any():
        scores[some] = keep_top_p(scores[some], top_p[some])
    return scores.masked_fill_(scores < log_min_p, -torch.inf)


def keep_top_k(scores: Tensor, k: Tensor) -> Tensor:
    """Set all but each row's k largest, and their ties, to -inf. k [rows, 1] int64."""
    return scores.masked_fill(scores < scores.topk(int(k.max())).values.gather(1, k - 1), -torch.inf)


def keep_top_p(scores: Tensor, p: Tensor) -> Tensor:
    """Keep each row's fewest tokens whose probabilities reach p [rows, 1], and their ties."""
    ranked = scores.sort(descending=True).values
    reached = _masses(ranked).cumsum_(1)
    last = torch.searchsorted(reached, (reached[:, -1:].double() * p).long()).clamp_(max=scores.shape[1] - 1)
    return scores.masked_fill(scores < ranked.gather(1, last), -torch.inf)


def _masses(scores: Tensor) -> Tensor:
    return scores.exp().mul_(PEAK_MASS).long()


def normalizers(logits: Tensor) -> Tensor:
    """[rows, 2] float32: a logit less its row's first, and then less the second, is its logprob.

    The second is NaN unless the row's largest logit is finite.
    """
    peaks = logits.amax(1, keepdim=True).float()
    parts = zip(logits.split(ROWS_AT_ONCE), peaks.split(ROWS_AT_ONCE), strict=True)
    totals = torch.cat([_masses(part - peak).sum(1, keepdim=True) for part, peak in parts])
    return torch.cat([peaks, torch.where(peaks.isfinite(), (totals.double() / PEAK_MASS).log().float(), torch.nan)], 1)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The ids of `topk`, with the lower one first among equals."""
    found = []
    for part in logits.split(ROWS_AT_ONCE):
        bits = part.float().view(torch.int32)
        keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long().mul_(1 << 32)
        found.append(keys.sub_(torch.arange(keys.shape[1], device=keys.device)).topk(count).indices)
    return torch.cat(found)


def mix(bits: Bits) -> Bits:
    """SplitMix64's output function on int64. The masks make the shifts logical."""
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * MIX_1
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * MIX_2
    return bits ^ ((bits >> 31) & (2**33 - 1))


def gumbel_argmax(scores: Tensor, keys: Tensor) -> Tensor:
    """Draw one token [rows] int64 from each row's softmax. A row whose key is 0 takes its largest score.

    keys [rows] int64. A token's noise depends on the row's key and on its own id, and on nothing else.
    """
    bits = mix(keys[:, None] + torch.arange(scores.shape[1], device=scores.device) * GOLDEN)
    # The largest noise comes from the values nearest 0, where a float32 is finest.
    uniform = ((((bits >> 32) & (2**32 - 1)).float() + 0.5) * 2**-32).clamp_(max=BELOW_ONE)
    noise = -torch.log(-torch.log1p(-uniform))
    return (scores + noise * (keys != 0)[:, None]).argmax(1)
