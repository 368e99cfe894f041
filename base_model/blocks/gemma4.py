"""The blocks of the parts that only Gemma 4 has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.blocks.mlp import MlpBlock, load_mlp
from loramux.base_model.experts import Mixture
from loramux.base_model.families.gemma4 import LAYER_EMBEDDING, Beside, LayerInput, LayerInputs, LayerScalar
from loramux.base_model.norms import load_other_norms
from loramux.base_model.parts import Part
from loramux.base_model.projection import Projection
from loramux.kernels.operands import Norm, OutputNorm


def _layer_inputs(part: LayerInputs, step: Step) -> Tensor:
    return step.batch.buffer("layer inputs", part.layers, part.width)


@dataclass(frozen=True)
class BesideBlock(Block):
    dense: MlpBlock
    mixture: Mixture
    router_norm: Norm
    norms: list[OutputNorm]  # the router's `other_norms`

    def run(self, last: Output, step: Step) -> Output:
        ops, hidden, router = step.ops, step.batch.hidden, self.mixture.router
        before_experts, after_experts, after_both = self.norms
        dense = ops.finish(*self.dense.run(last, step))
        x = ops.normalize(router.site, hidden.clone(), before_experts)
        router_input = ops.input_for(functional.rms_norm(hidden, hidden.shape[1:], *self.router_norm), router).values
        routed = ops.normalize(router.site, ops.moe(self.mixture, x, router_input), after_experts)
        return Output(None, ops.normalize(router.site, routed.add_(dense), after_both))


@dataclass(frozen=True)
class LayerInputsBlock(Block):
    part: LayerInputs
    table: Tensor  # [vocabulary, layers, width]
    projection: Projection

    def run(self, last: Output, step: Step) -> Output:
        y = step.ops.finish(*last)  # the adapters' kernels have one product under way at a time
        inputs = torch.index_select(self.table, 0, step.batch.ids, out=_layer_inputs(self.part, step))
        projected = step.ops.finish(*step.linear(step.batch.embedded, self.projection)).view_as(inputs)
        torch.add(projected, inputs, alpha=self.part.width**0.5, out=inputs).mul_(0.5**0.5)
        return Output(None, y)


@dataclass(frozen=True)
class LayerInputBlock(Block):
    part: LayerInput
    gate: Projection
    back: Projection

    def run(self, last: Output, step: Step) -> Output:
        hidden = step.batch.hidden.add_(step.ops.finish(*last))
        gate = functional.gelu(step.ops.finish(*step.linear(hidden, self.gate)), approximate="tanh")
        return step.linear(gate.mul_(_layer_inputs(self.part.inputs, step)[:, self.part.layer]), self.back)


@dataclass(frozen=True)
class LayerScalarBlock(Block):
    """The scalars of all layers multiply to too small a number to fold them into the norms."""

    scalar: float

    def run(self, last: Output, step: Step) -> Output:
        y = step.ops.finish(*last)
        torch._foreach_mul_([step.batch.hidden, y], self.scalar)  # one kernel for both
        return Output(None, y)


def load_beside(part: Beside, loading: Loading) -> BesideBlock:
    checkpoint, mixture, hidden = loading.checkpoint, loading.mixture, part.dense.hidden
    assert mixture
    gains = checkpoint.vector(f"{part.at}.router.per_expert_scale", part.experts).to(loading.device, copy=True)
    weight = checkpoint.vector(f"{part.at}.router.scale", hidden) * hidden**-0.5
    return BesideBlock(
        load_mlp(part.dense, loading),
        replace(mixture, experts=mixture.experts._replace(routing=mixture.experts.routing._replace(gains=gains))),
        Norm(weight.to(loading.device, loading.dtype), checkpoint.config.norm_eps),
        load_other_norms(checkpoint, mixture.router.site, loading.dtype, loading.device),
    )


def load_layer_inputs(part: LayerInputs, loading: Loading) -> LayerInputsBlock:
    shape = part.vocab_size, part.layers * part.width
    table = loading.checkpoint.lookup(LAYER_EMBEDDING, shape, loading.dtype, loading.device)
    return LayerInputsBlock(part, table.unflatten(1, (part.layers, -1)), *loading.projections)


def load_layer_input(part: LayerInput, loading: Loading) -> LayerInputBlock:
    return LayerInputBlock(part, *loading.projections)


def load_layer_scalar(part: LayerScalar, loading: Loading) -> LayerScalarBlock:
    return LayerScalarBlock(loading.checkpoint.vector(part.tensor, 1).item())


GEMMA4_LOADERS: dict[type[Part], Callable[[Any, Loading], Block]] = {
    Beside: load_beside,
    LayerInputs: load_layer_inputs,
    LayerInput: load_layer_input,
    LayerScalar: load_layer_scalar,
}
