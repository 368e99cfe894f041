"""What the kernels and their references pass around."""

from typing import NamedTuple

from torch import Tensor

FP8_MAX = 448.0
FP8_BLOCK = 128  # in block FP8, the inputs and outputs that share a scale, in the weight and in each row of its input
INT8_MAX = 127
SMALLEST_PEAK = 1e-12  # keeps the scale of an all-zero row above zero


class Input(NamedTuple):
    """A product's input: [tokens, inputs] as it is, or in FP8 with a float32 scale for each token."""

    values: Tensor
    scales: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Placement(NamedTuple):
    """Where a layer's rotated queries, keys and values go."""

    angles: Tensor  # [positions, head_dim] float32: cosines, then sines
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32: page * page size + place in the page
    queries: Tensor  # [tokens, heads, head_dim]
    cache: Tensor  # [2, pages, page size, kv heads, head_dim]: keys, then values
