"""The operations between a decoder's linear layers. This is where adapters enter the layers."""

from torch import Tensor

from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.moe.operands import ExpertWeights, Routes
from loramux.kernels.operands import Activation, HeadLayout, Input, OutputNorm, Product, QkvTarget
from loramux.kernels.ops import Kernels


class LayerOps:
    """The fused operations between two linear layers. LoRA backends add their shrink and expand here.

    `prev` is the linear layer whose raw output y is, or None if y is finished already. `next` takes the Input that is
    returned. Each GEMM's input must come from one of these methods, and its output must go to one before the next
    input is made. This class runs a step that has no adapters, and each LoRA backend has a subclass.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def input_for(self, x: Tensor, next: Linear) -> Input:
        """x, in the form that `next` takes."""
        return self.kernels.quantize(x) if next.fp8_input else Input(x)

    def finish(self, prev: Linear | None, y: Product) -> Tensor:
        """Apply any scales, the adapters and `prev`'s output norm, in place. The methods below do this on their way."""
        y = self.kernels.scaled(y)
        if prev and prev.output_norm:
            self.kernels.normalize_output(y, prev.output_norm)
        return y

    def add_norm(self, prev: Linear | None, y: Product, hidden: Tensor, next: Linear) -> Input:
        """Add y to the residual stream, in place, and normalize that."""
        assert next.norm
        return self.kernels.add_norm(y, prev.output_norm if prev else None, hidden, next.norm, next.fp8_input)

    def rope(self, prev: Linear, y: Product, heads: HeadLayout, to: QkvTarget) -> None:
        """Rotate the queries and keys, and write the keys and values to the KV cache."""
        self.kernels.rope(y, prev.output_norm, heads, to)

    def activate(self, prev: Linear, y: Product, activation: Activation, next: Linear) -> Input:
        return self.kernels.activate(y, activation, next.fp8_input)

    def normalize(self, spec: LinearSpec, x: Tensor, norm: OutputNorm) -> Tensor:
        """In place, by one of the spec's `other_norms`, which an adapter may replace."""
        self.kernels.normalize_output(x, norm)
        return x

    def moe(self, moe: FusedMoE, x: Tensor, router_input: Tensor) -> Tensor:
        """The routed experts' weighted sum. `router_input` is what one of these methods gave for `moe.router`."""
        return self.kernels.moe(x, router_input, moe.experts)

    def experts(self, gate_up: LinearSpec, x: Tensor, routes: Routes, weights: ExpertWeights) -> Tensor:
        """As `moe`, for a model that has routed its tokens itself. The linear layer after `gate_up` is their down."""
        return self.kernels.experts(x, routes, weights)

    def mla_compress(self, prev: Linear, y: Product, mla: MLAWeights, to: QkvTarget) -> Tensor:
        """This and the next two are the steps of `kernels.mla.reference`."""
        queries: Tensor = self.kernels.mla.compress(self.kernels.scaled(y), mla, to)
        return queries

    def mla_absorb(self, prev: Linear | None, queries: Product, mla: MLAWeights, to: QkvTarget) -> None:
        self.kernels.mla.absorb(self.finish(prev, queries), mla, to)

    def mla_emit(self, attended: Tensor, mla: MLAWeights) -> Tensor:
        values: Tensor = self.kernels.mla.emit(attended, mla)
        return values
