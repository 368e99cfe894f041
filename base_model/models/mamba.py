"""The Mamba-2 layer's spec, which Nemotron-H and Granite 4 share."""

from dataclasses import dataclass

from loramux.base_model.specs.linear import UNNUMBERED, LinearSpec, Slice

MAMBA = "linear_attention"  # as transformers names such a layer's type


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
        projected, norm = Slice(f"{at}.in_proj", 2 * inner + 2 * shared + self.heads), Slice(f"{at}.norm", inner)
        return [
            LinearSpec(UNNUMBERED, "qkv", self.hidden, (projected,), self.bias, self.norm, other_norms=(norm,)),
            LinearSpec(UNNUMBERED, "out", inner, (Slice(f"{at}.out_proj", self.hidden),), self.bias),
        ]
