"""The Mamba-2 layer's spec, which Nemotron-H and Granite 4 share."""

from dataclasses import dataclass, replace
from typing import Self

from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice
from loramux.base_model.specs.split import Split


@dataclass(frozen=True)
class MambaSpec:
    """Mamba-2, a state space model with a recurrent state in place of a KV cache."""

    at: str
    hidden: int
    norm: str
    heads: int
    width: int  # of a head
    groups: int  # of heads, which share B and C, and are normalized together
    state: int
    taps: int  # of the convolution
    step_limits: tuple[float, ...]
    eps: float  # of the gated norm
    bias: bool
    convolution_bias: bool

    def __post_init__(self) -> None:
        if min(self.heads, self.width, self.groups, self.state, self.taps - 1) < 1 or self.heads % self.groups:
            raise ValueError(
                "Mamba's sizes must be positive, its heads a multiple of its groups, and its taps at least 2"
            )
        if len(self.step_limits) != 2 or not 0 <= self.step_limits[0] <= self.step_limits[1]:
            raise ValueError("time_step_limit must be two ascending numbers, from 0 up")

    def linear_specs(self) -> list[LinearSpec]:
        at, inner, shared = self.at, self.heads * self.width, self.groups * self.state
        channels, heads = (inner, shared, shared), (self.heads,)  # of the convolution: x, B and C
        sections = inner, *channels, self.heads
        projected, norm = Slice(f"{at}.in_proj", sum(sections)), Slice(f"{at}.norm", inner)
        tensors = {"conv1d.weight": channels, "conv1d.bias": channels, "A_log": heads, "dt_bias": heads, "D": heads}
        inputs = LinearSpec(UNNUMBERED, "qkv", self.hidden, (projected,), self.bias, self.norm, other_norms=(norm,))
        return [
            replace(inputs, sections=sections, head_tensors=tuple((f"{at}.{x}", own) for x, own in tensors.items())),
            LinearSpec(UNNUMBERED, "out", inner, (Slice(f"{at}.out_proj", self.hidden),), self.bias),
        ]

    def shard(self, split: Split) -> Self:
        """A group is normalized on one rank. Where there are too few for that, every rank runs the whole layer."""
        if split.whole_attention or self.groups % split.ranks:
            return self
        own = replace(self, heads=self.heads // split.ranks, groups=self.groups // split.ranks)
        return self if own.linear_specs()[0].outputs % split.unit else own  # likewise if no GEMM would take that
