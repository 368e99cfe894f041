"""What the sampling kernels and their references take and give."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PEAK_MASS = 2.0**40  # probabilities are added as integers, and this is that of a row's likeliest token
ALIGNMENT = 16  # the kernels take rows that start at a multiple of so many columns, and may be read up to the next

# The settings of one row of logits. All but the first two are float32, flags and counts too, so a kernel reads any of
# them in one way.
ROW = np.dtype(
    [
        ("key", np.int64),  # of its noise. 0 makes it greedy
        ("slot", np.int64),  # its request slot
        ("is_draft", np.float32),  # then its token is not its slot's last
        ("is_biased", np.float32),
        ("is_penalized", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("mask", np.float32),  # its place among the step's masks, or -1
        ("temperature", np.float32),  # 1 if it is greedy. This and the next three then change nothing
        ("top_k", np.float32),  # 0 keeps every token
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("wants_logprob", np.float32),  # of its token, by the model's own logits
        ("wants_scores", np.float32),  # those that its token was drawn from
    ],
    align=True,
)


class RowSettings(NamedTuple):
    """A `ROW` for each row of a step's logits."""

    host: NDArray[np.void]
    device: Tensor  # the same bytes, as [rows, words] int64

    @property
    def slots(self) -> Tensor:
        return self.device[:, 1]


class Adjustments(NamedTuple):
    """What changes logits before the temperature does. The first two have a multiple of ALIGNMENT columns."""

    bias: Tensor  # [request slots, columns] float32
    seen: Tensor  # [request slots, columns] int32: twice the times that a token was generated, plus 1 if prompted
    drafts: Tensor  # [rows, any] int32: more tokens that count as generated, padded with -1
    masks: Tensor  # [masks, at least width / 8] uint8: a bit for each token, lowest first, set if it may be drawn


class Drawn(NamedTuple):
    """A token for each row. A row is broken if it has a NaN, or nothing above -inf."""

    tokens: Tensor  # [rows] int64. A broken row's is some valid id
    outcomes: Tensor  # [rows, at least 2] float32: the token, or -1 if broken; and its logprob, if that is wanted
