"""The operands of the per-token kernels and the GEMMs, which their references take too."""

from typing import Literal, NamedTuple

from torch import Tensor

FP8_MAX = 448.0
FP8_BLOCK = 128  # in block FP8, the inputs and outputs that share a scale, in the weight and in each row of its input
INT8_MAX = 127
SMALLEST_PEAK = 1e-12  # keeps the scale of an all-zero row above zero

# With "clamped", gate is at most LIMIT and up within it, and the result is gate·sigmoid(STEEPNESS·gate)·(up + 1).
# "relu2" has no gate, and is relu(up) squared.
Activation = Literal["silu", "gelu_pytorch_tanh", "clamped", "relu2"]
LIMIT, STEEPNESS = 7.0, 1.702


def activation_inputs(activation: Activation) -> int:
    """How many of a GEMM's outputs make one of the activation's."""
    return 1 if activation == "relu2" else 2


class Input(NamedTuple):
    """A GEMM's input: [tokens, inputs] as it is, or in FP8 with a float32 scale for each token."""

    values: Tensor
    scales: Tensor | None = None


class Unscaled(NamedTuple):
    """An FP8 GEMM's output without its scales. The kernel that reads it applies them on its way."""

    values: Tensor  # [tokens, outputs]
    token_scales: Tensor
    output_scales: Tensor


Product = Tensor | Unscaled  # a GEMM's output


def with_scales(y: Product) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The fields of an `Unscaled`, for either kind of product."""
    return y if isinstance(y, Unscaled) else (y, None, None)


def values_of(y: Product) -> Tensor:
    return y.values if isinstance(y, Unscaled) else y


class Norm(NamedTuple):
    """An RMSNorm over a whole row."""

    weight: Tensor
    eps: float


class OutputNorm(NamedTuple):
    """RMSNorms over equal groups of a GEMM's outputs, such as each head's. Columns past the last are left alone."""

    weight: Tensor  # [len(groups), a group's width]
    eps: float
    groups: tuple[int, ...] = (1,)  # how many consecutive groups take each row. With over two rows, all are ones
    bare: int = 0  # how many more follow those, and have no weight
    gated: bool = False  # of the first row's groups, every second holds gates, and is left alone
    start: int = 0  # where an adapter that replaces the weight has it, in its norm vector


class HeadLayout(NamedTuple):
    """How a QKV GEMM's output holds its heads, and how they are stored."""

    width: int  # in the output. Those of a QkvTarget may be wider, and end in zeros
    interleaved: bool = False  # RoPE's pairs are neighbours, rather than half the rotated width apart
    key_scale: float = 1.0  # an FP8 cache holds the keys over this
    value_scale: float = 1.0
    gated: bool = False  # each query is followed by as many gates
    query_growth: tuple[float, int] | None = None  # (rate, span): queries are 1 + rate·ln(1 + position // span) as long


class QkvTarget(NamedTuple):
    """Where a layer's queries, keys and values go after RoPE."""

    cos_sin: Tensor  # [positions, rotated width] float32: cosines, then sines
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32: page * page size + place in the page
    queries: Tensor  # [tokens, heads, head_dim]
    cache: Tensor  # [2, pages, page size, kv heads, head_dim]: keys, then values
