"""Sampling masks: the tokens that a row was drawn from, over which a trainer renormalizes its own logprobs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.app.common.messages import Logprob
from loramux.app.common.sampling_params import MAX_SAMPLING_MASK
from loramux.app.engine.sample.logprobs import compute_logprobs
from loramux.app.engine.sample.rows import Mask
from loramux.app.engine.transfer import download


class SamplingMasks(NamedTuple):
    """The masks of some of a step's rows, as host tensors to be read once it has finished.

    They leave the device as bits, since ties make their sizes unknown until then.
    """

    rows: list[int]
    random: list[bool]  # a greedy row is drawn from its token alone
    bits: Tensor  # [rows, width / 8] uint8, lowest first
    logprobs: Tensor  # [rows]: of each token, within its mask

    def add_to(self, scores: dict[int, Logprob], tokens: list[int]) -> None:
        bits = self.bits.numpy()
        used = np.flatnonzero(bits != 0)
        ones = np.flatnonzero(np.unpackbits(bits.ravel()[used], bitorder="little"))
        places, width = used[ones // 8] * 8 + ones % 8, 8 * bits.shape[1]
        ends = np.searchsorted(places, np.arange(1, len(bits)) * width)
        masks = np.split((places % width).astype(np.int32), ends)
        for row, random, mask, logprob in zip(self.rows, self.random, masks, self.logprobs.tolist(), strict=True):
            scores[row].sampling_mask = (mask if random else np.int32(tokens[row])).tobytes()
            scores[row].sampling_logprob = logprob if random else 0.0


def compute_masks(scores: Tensor, tokens: Tensor, wanted: Mask, random: Mask, bit_values: Tensor) -> SamplingMasks:
    """scores [wanted rows, width] are those that `tokens` were drawn from. A mask that is too large is left empty."""
    octets = functional.pad((scores > -torch.inf).view(torch.uint8), (0, -scores.shape[1] % 8)).unflatten(1, (-1, 8))
    sizes = octets.sum(2, dtype=torch.uint8).sum(1, keepdim=True)  # one sum would first widen every byte to 64 bits
    bits = octets.mul_(bit_values).sum(2, dtype=torch.uint8).mul_(sizes <= MAX_SAMPLING_MASK)
    logprobs = compute_logprobs(scores, tokens, [0] * len(tokens)).values[:, 0]
    return SamplingMasks(np.flatnonzero(wanted).tolist(), random[wanted].tolist(), download(bits), logprobs)
