"""The modules that hold the base model's GEMMs. `loader` builds them, and `LayerOps` runs what lies between them."""

from dataclasses import dataclass

from torch import Tensor

from loramux.base_model.quantization.weights import Matmul, Weight
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.moe.operands import Experts
from loramux.kernels.operands import Norm, OutputNorm


@dataclass(frozen=True)
class Linear:
    """A linear layer with its weights: one GEMM, and the norms around it, which `LayerOps` applies."""

    spec: LinearSpec
    matmul: Matmul
    fp8_input: bool = False
    norm: Norm | None = None  # of its input
    output_norm: OutputNorm | None = None
    weights: tuple[Weight, ...] = ()  # those that `matmul` multiplies by, side by side, unless it has a copy of its own
    bias: Tensor | None = None


@dataclass(frozen=True)
class FusedMoE:
    """The router and the routed experts of one MoE layer. `LayerOps.moe` runs them."""

    router: Linear
    experts: Experts
