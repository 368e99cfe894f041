"""Qwen3.5's gates on attention and on the shared expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from loramux.base_model.blocks.attention import AttentionBlock, load_attention
from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.blocks.delta_net import DeltaNetBlock
from loramux.base_model.blocks.mlp import MlpBlock, SparseBlock
from loramux.base_model.families.qwen3_5 import DeltaNet, GatedAttention, GatedShared
from loramux.base_model.parts import Part
from loramux.base_model.projection import Projection
from loramux.base_model.variants import VariantJoints
from loramux.kernels.dense import dense_product


class GatedAttentionBlock(AttentionBlock):
    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        assert isinstance(step.joints, VariantJoints)
        heads, width = self.part.heads, self.part.head_dim
        gates = y[:, : 2 * heads * width].unflatten(1, (heads, 2, width))[:, :, 1]
        return step.joints.gate(attended[..., :width], gates, silu=False)


@dataclass(frozen=True)
class GatedSharedBlock(SparseBlock):
    gate: Projection

    def share(self, shared: MlpBlock, x: Tensor, step: Step) -> Output:
        joints = step.joints
        assert isinstance(joints, VariantJoints)
        opening = self.gate.multiply(joints.feed(x, self.gate), step.kernels)
        joints.settle(self.gate, opening)
        _, y = super().share(shared, x, step)
        joints.settle(shared.down, y)
        return Output(None, joints.gate(y[:, None], opening[:, None], silu=False))


def load_gated_shared(part: GatedShared, loading: Loading) -> GatedSharedBlock:
    assert loading.mixture
    gate_up, down, gate = loading.projections
    if gate.fp8:  # no FP8 product is one column wide
        gate = replace(gate, weight=dense_product(loading.checkpoint.table(part.gate, gate.dtype, loading.device)))
    return GatedSharedBlock(loading.mixture, MlpBlock(gate_up, down), gate)


QWEN3_5_LOADERS: dict[type[Part], Callable[[Any, Loading], Block]] = {
    DeltaNet: DeltaNetBlock,
    GatedAttention: partial(load_attention, kind=GatedAttentionBlock),
    GatedShared: load_gated_shared,
}
