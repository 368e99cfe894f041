"""The layers that only Gemma 4 has. `models.gemma4` says what each computes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.layers.base import AllReduce, Layer, LayerOutput, LoadContext, Step
from loramux.base_model.layers.mlp import MlpLayer, load_mlp
from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.loader.norms import load_other_norms
from loramux.base_model.models.gemma4 import (
    LAYER_EMBEDDING,
    MlpAndMoESpec,
    PerLayerEmbeddingSpec,
    PerLayerInputSpec,
    ResidualScaleSpec,
)
from loramux.base_model.specs.layers import LayerSpec
from loramux.kernels.operands import Norm, OutputNorm


def _layer_inputs(spec: PerLayerEmbeddingSpec, step: Step) -> Tensor:
    return step.batch.buffer("layer inputs", spec.layers, spec.width)


@dataclass(frozen=True)
class MlpAndMoELayer(Layer):
    dense: MlpLayer
    moe: FusedMoE
    router_norm: Norm
    norms: list[OutputNorm]  # the router's `other_norms`
    rowwise = True

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        return self.forward_part(last, step, lambda whole: whole)

    def forward_part(self, last: LayerOutput, step: Step, all_reduce: AllReduce) -> LayerOutput:
        """Each branch has a norm of its own, which must follow its sum."""
        ops, hidden, router = step.ops, step.batch.hidden, self.moe.router
        before_experts, after_experts, after_both = self.norms
        dense = ops.finish(*all_reduce(self.dense.forward(last, step)))
        x = ops.normalize(router.spec, hidden.clone(), before_experts)
        router_input = ops.input_for(functional.rms_norm(hidden, hidden.shape[1:], *self.router_norm), router).values
        routed = ops.finish(*all_reduce(LayerOutput(None, ops.moe(self.moe, x, router_input))))
        routed = ops.normalize(router.spec, routed, after_experts)
        return LayerOutput(None, ops.normalize(router.spec, routed.add_(dense), after_both))


@dataclass(frozen=True)
class PerLayerEmbeddingLayer(Layer):
    spec: PerLayerEmbeddingSpec
    table: Tensor  # [vocabulary, layers, width]
    projection: Linear

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        y = step.ops.finish(*last)  # the adapters' kernels have one GEMM under way at a time
        inputs = torch.index_select(self.table, 0, step.batch.ids, out=_layer_inputs(self.spec, step))
        projected = step.ops.finish(*step.linear(step.batch.embedded, self.projection)).view_as(inputs)
        torch.add(projected, inputs, alpha=self.spec.width**0.5, out=inputs).mul_(0.5**0.5)
        return LayerOutput(None, y)


@dataclass(frozen=True)
class PerLayerInputLayer(Layer):
    spec: PerLayerInputSpec
    gate: Linear
    back: Linear

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        hidden = step.batch.hidden.add_(step.ops.finish(*last))
        gate = functional.gelu(step.ops.finish(*step.linear(hidden, self.gate)), approximate="tanh")
        return step.linear(gate.mul_(_layer_inputs(self.spec.inputs, step)[:, self.spec.layer]), self.back)


@dataclass(frozen=True)
class ResidualScaleLayer(Layer):
    """Scales the hidden state. All layers' scalars multiply to too small a number to fold into the norms."""

    scalar: float
    rowwise = True

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        y = step.ops.finish(*last)
        torch._foreach_mul_([step.batch.hidden, y], self.scalar)  # one kernel for both
        return LayerOutput(None, y)


def load_mlp_and_moe(spec: MlpAndMoESpec, context: LoadContext) -> MlpAndMoELayer:
    checkpoint, moe, hidden = context.checkpoint, context.moe, spec.dense.hidden
    assert moe
    gains = checkpoint.vector(f"{spec.at}.router.per_expert_scale", spec.experts).to(context.device, copy=True)
    weight = checkpoint.vector(f"{spec.at}.router.scale", hidden) * hidden**-0.5
    return MlpAndMoELayer(
        load_mlp(spec.dense, context),
        replace(moe, experts=moe.experts._replace(routing=moe.experts.routing._replace(gains=gains))),
        Norm(weight.to(context.device, context.dtype), checkpoint.config.norm_eps),
        load_other_norms(checkpoint, moe.router.spec, context.dtype, context.device),
    )


def load_per_layer_embedding(spec: PerLayerEmbeddingSpec, context: LoadContext) -> PerLayerEmbeddingLayer:
    shape = spec.vocab_size, spec.layers * spec.width
    table = context.checkpoint.lookup(LAYER_EMBEDDING, shape, context.dtype, context.device)
    return PerLayerEmbeddingLayer(spec, table.unflatten(1, (spec.layers, -1)), *context.linears)


def load_per_layer_input(spec: PerLayerInputSpec, context: LoadContext) -> PerLayerInputLayer:
    return PerLayerInputLayer(spec, *context.linears)


def load_residual_scale(spec: ResidualScaleSpec, context: LoadContext) -> ResidualScaleLayer:
    return ResidualScaleLayer(context.checkpoint.vector(spec.tensor, 1).item())


GEMMA4_LOADERS: dict[type[LayerSpec], Callable[[Any, LoadContext], Layer]] = {
    MlpAndMoESpec: load_mlp_and_moe,
    PerLayerEmbeddingSpec: load_per_layer_embedding,
    PerLayerInputSpec: load_per_layer_input,
    ResidualScaleSpec: load_residual_scale,
}
