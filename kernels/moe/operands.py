"""The operands of the mixture-of-experts (MoE) kernels and of their reference.

The router assigns a token to its `top` experts (top-k). An *assignment* is one such pair of a token and an expert, and
its number is token * top + place.
"""

from typing import NamedTuple

from torch import Tensor

from loramux.kernels.gemm.packing import Packed
from loramux.kernels.operands import FP8_BLOCK, Activation

LEAST_TOTAL = 1e-20  # added to the sum that renormalizes a token's weights


class Routing(NamedTuple):
    """How a token's logits choose its experts and weigh them."""

    top: int
    renormalize: bool = True  # whether the weights of the chosen sum to `scale`
    sigmoid: bool = False  # or else softmax
    scale: float = 1.0
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # that a token may choose from
    correction: Tensor | None = None  # [experts] float32: added to the scores for choosing, and not for weighing
    held: range | None = None  # the experts whose weights are here, if not all. The others add nothing to the sum
    group_best: int = 2  # a group's score is the sum of its best so many: one or two
    gains: Tensor | None = None  # [experts] float32: multiplies each one's weight, after renormalizing
    record: Tensor | None = None  # [most tokens, top] int32: its first rows get the choices, among all experts


class Routes(NamedTuple):
    """The router's result: each token's top-k experts, and their weights."""

    chosen: Tensor  # [tokens, top] int32: different experts, best first
    weights: Tensor  # [tokens, top] float32


def among_held(chosen: Tensor, held: range) -> Tensor:
    """Each expert's place in `held`. One that is elsewhere gets the place after the last."""
    return (chosen - held.start).masked_fill_((chosen < held.start) | (chosen >= held.stop), len(held))


class Stack(NamedTuple):
    """One linear layer's weight for every expert, one below another: [experts * outputs, inputs]."""

    weight: Tensor | Packed  # a tensor is in the model's dtype, FP8 or INT8, and its inputs are rounded to match
    outputs: int
    scales: Tensor | None = None  # float32: [experts * outputs] for FP8 and INT8, or [blocks down, blocks across]
    orders: Tensor | None = None  # [experts, inputs] int32: `Packed.order` for each expert
    bias: Tensor | None = None  # [experts * outputs]

    @property
    def span(self) -> int:
        """How many inputs are rounded with one scale, or 0 if a row is not cut for that."""
        return FP8_BLOCK if self.scales is not None and self.scales.ndim == 2 else 0

    @property
    def fp8(self) -> bool:
        """Whether it takes its input in FP8."""
        return self.code in ("fp8", "block fp8")

    @property
    def code(self) -> str:
        """Names its form in the tuning table."""
        if isinstance(self.weight, Packed):
            return f"packed {self.weight.code}"
        if self.span:
            return "block fp8"
        return "16 bits" if self.scales is None else "fp8" if self.weight.is_floating_point() else "int8"


class ExpertWeights(NamedTuple):
    """The experts' two GEMMs. Gate-up has two stacks, side by side in its output, where they differ in form."""

    gate_up: tuple[Stack, ...]
    down: tuple[Stack, ...]
    activation: Activation = "silu"

    @property
    def gemms(self) -> tuple[tuple[Stack, ...], tuple[Stack, ...]]:
        return self.gate_up, self.down

    @property
    def experts(self) -> int:
        return self.down[0].weight.shape[0] // self.down[0].outputs


class Experts(NamedTuple):
    """All of a layer's routed experts, with their router."""

    router: Tensor  # [experts, hidden], never quantized
    router_bias: Tensor | None
    routing: Routing
    weights: ExpertWeights
