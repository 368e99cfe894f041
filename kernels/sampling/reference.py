"""Sampling kernels in plain torch: top-k, top-p, log-softmax and the Gumbel draw. `cuda` has three for the GPU.

`scores` are [rows, width] float32, with no NaN, and with 0 as each row's largest. Probabilities are summed as integers,
so that on any device a row's result depends neither on the other rows nor on how many columns of -inf follow its own.
"""

import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
MIX_1 = 0xBF58476D1CE4E5B9 - (1 << 64)
MIX_2 = 0x94D049BB133111EB - (1 << 64)
BELOW_ONE = 1 - 2**-24
PEAK_MASS = 2.0**40  # of a row's likeliest token


def keep_top_k(scores: Tensor, k: Tensor) -> Tensor:
    """Set all but each row's k largest, and their ties, to -inf. k [rows] int32, from 1 to width - 1."""
    largest = scores.topk(int(k.max())).values
    return scores.masked_fill(scores < largest.gather(1, k.long()[:, None] - 1), -torch.inf)


def keep_top_p(scores: Tensor, p: Tensor) -> Tensor:
    """Keep each row's fewest tokens whose probabilities reach p, and their ties. p [rows] float32, below 1."""
    ranked = scores.sort(descending=True).values
    reached = _masses(ranked).cumsum_(1)
    last = torch.searchsorted(reached, (reached[:, -1:].double() * p[:, None]).long()).clamp_(max=scores.shape[1] - 1)
    return scores.masked_fill(scores < ranked.gather(1, last), -torch.inf)


def _masses(scores: Tensor) -> Tensor:
    return scores.exp().mul_(PEAK_MASS).long()


def log_softmax(logits: Tensor) -> Tensor:
    """[rows, width] float32, of any logits."""
    scores = logits - logits.amax(1, keepdim=True).float()
    return scores.sub_((_masses(scores).sum(1, keepdim=True).double() / PEAK_MASS).log().float())


def likeliest(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, with the lower id first among equals."""
    bits = logprobs.view(torch.int32)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long().mul_(1 << 32)
    ids = keys.sub_(torch.arange(keys.shape[1], device=keys.device)).topk(count).indices
    return logprobs.gather(1, ids), ids


def mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function on int64. The masks make torch's shifts logical."""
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
