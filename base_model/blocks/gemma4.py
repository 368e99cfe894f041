"""The blocks of the parts that only Gemma 4 has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.blocks.mlp import MlpBlock
from loramux.base_model.experts import Mixture
from loramux.base_model.families.gemma4 import LAYER_EMBEDDING, Beside, LayerInput, LayerInputs, LayerScalar
from loramux.base_model.norms import load_other_norms
from loramux.base_model.parts import Part
from loramux.base_model.projection import Projection
from loramux.base_model.variants import VariantJoints
from loramux.kernels.operands import Norm
from loramux.kernels.variant_reference import OutputNorm

BEFORE_EXPERTS, AFTER_EXPERTS, AFTER_BOTH = range(3)  # the router's `other_norms`


def _settled(last: Output, step: Step) -> Tensor:
    assert isinstance(step.joints, VariantJoints)
    if last.done:
        step.joints.settle(last.done, last.y)
    return last.y


def _project(x: Tensor, projection: Projection, step: Step) -> Output:
    return Output(projection, projection.multiply(step.joints.feed(x, projection), step.kernels))


def _layer_inputs(part: LayerInputs, step: Step) -> Tensor:
    return step.batch.buffer("layer inputs", part.layers, part.width)


@dataclass(frozen=True)
class BesideBlock(Block):
    dense: MlpBlock
    mixture: Mixture
    router_norm: Norm
    norms: list[OutputNorm]

    def run(self, last: Output, step: Step) -> Output:
        joints, hidden, router = step.joints, step.batch.hidden, self.mixture.router
        assert isinstance(joints, VariantJoints)

        def normalized(y: Tensor, place: int) -> Tensor:
            joints.normalize(router.site, place, y, self.norms[place])
            return y

        dense = _settled(self.dense.run(last, step), step)
        x = normalized(hidden.clone(), BEFORE_EXPERTS)
        seen = joints.feed(functional.rms_norm(hidden, hidden.shape[1:], *self.router_norm), router).values
        routed = normalized(joints.mix(self.mixture, x, seen), AFTER_EXPERTS)
        return Output(None, normalized(routed.add_(dense), AFTER_BOTH))


@dataclass(frozen=True)
class LayerInputsBlock(Block):
    part: LayerInputs
    table: Tensor  # [vocabulary, layers, width]
    projection: Projection

    def run(self, last: Output, step: Step) -> Output:
        y = _settled(last, step)  # the adapters' kernels have one product under way at a time
        inputs = torch.index_select(self.table, 0, step.batch.ids, out=_layer_inputs(self.part, step))
        projected = _settled(_project(step.batch.embedded, self.projection, step), step).view_as(inputs)
        torch.add(projected, inputs, alpha=self.part.width**0.5, out=inputs).mul_(0.5**0.5)
        return Output(None, y)


@dataclass(frozen=True)
class LayerInputBlock(Block):
    part: LayerInput
    gate: Projection
    back: Projection

    def run(self, last: Output, step: Step) -> Output:
        hidden = step.batch.hidden.add_(_settled(last, step))
        gate = functional.gelu(_settled(_project(hidden, self.gate, step), step), approximate="tanh")
        return _project(gate.mul_(_layer_inputs(self.part.inputs, step)[:, self.part.layer]), self.back, step)


@dataclass(frozen=True)
class LayerScalarBlock(Block):
    """The scalars of all layers multiply to too small a number to fold them into the norms."""

    scalar: float

    def run(self, last: Output, step: Step) -> Output:
        y = _settled(last, step)
        torch._foreach_mul_([step.batch.hidden, y], self.scalar)  # one kernel for both
        return Output(None, y)


def load_beside(part: Beside, loading: Loading) -> BesideBlock:
    checkpoint, mixture, hidden = loading.checkpoint, loading.mixture, part.dense.hidden
    assert mixture
    gains = checkpoint.vector(f"{part.at}.router.per_expert_scale", part.experts).to(loading.device, copy=True)
    weight = checkpoint.vector(f"{part.at}.router.scale", hidden) * hidden**-0.5
    return BesideBlock(
        MlpBlock(*loading.projections),
        replace(mixture, routing=mixture.routing._replace(gains=gains)),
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
