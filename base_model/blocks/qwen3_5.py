"""Qwen3.5's gates on attention and on the shared expert."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from loramux.base_model.blocks.attention import AttentionBlock, load_attention
from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.blocks.delta_net import DeltaNetBlock
from loramux.base_model.blocks.mlp import MlpBlock
from loramux.base_model.families.qwen3_5 import DeltaNet, GatedAttention, GatedShared
from loramux.base_model.parts import Part
from loramux.base_model.variants import VariantJoints
from loramux.kernels.dense import dense_product


class GatedAttentionBlock(AttentionBlock):
    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        assert isinstance(step.joints, VariantJoints)
        heads, width = self.part.heads, self.part.head_dim
        gates = y[:, : 2 * heads * width].unflatten(1, (heads, 2, width))[:, :, 1]
        return step.joints.gate(attended[..., :width], gates, silu=False)


class GatedSharedBlock(Block):
    def __init__(self, part: GatedShared, loading: Loading) -> None:
        assert loading.mixture
        gate_up, down, gate = loading.projections
        if gate.fp8:  # no FP8 product is one column wide
            gate = replace(gate, weight=dense_product(loading.checkpoint.table(part.gate, gate.dtype, loading.device)))
        self.mixture, self.shared, self.gate = loading.mixture, MlpBlock(gate_up, down), gate

    def run(self, last: Output, step: Step) -> Output:
        joints, hidden = step.joints, step.batch.hidden
        assert isinstance(joints, VariantJoints)
        x = joints.add_norm(*last, hidden, self.mixture.router).values
        hidden.add_(joints.mix(self.mixture, x))
        opening = self.gate.multiply(joints.feed(x, self.gate), step.kernels)
        joints.settle(self.gate, opening)
        _, y = self.shared.multiply(joints.feed(x, self.shared.gate_up), step)
        joints.settle(self.shared.down, y)
        return Output(None, joints.gate(y[:, None], opening[:, None], silu=False))


QWEN3_5_LOADERS: dict[type[Part], Callable[[Any, Loading], Block]] = {
    DeltaNet: DeltaNetBlock,
    GatedAttention: partial(load_attention, kind=GatedAttentionBlock),
    GatedShared: GatedSharedBlock,
}
