"""Qwen3.5's gates on attention and on the shared expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from loramux.base_model.blocks.attention import AttentionBlock, load_attention
from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.blocks.delta_net import DeltaNetBlock
from loramux.base_model.blocks.mlp import MlpBlock, SparseBlock, load_mlp
from loramux.base_model.families.qwen3_5 import DeltaNet, GatedAttention, GatedShared
from loramux.base_model.parts import Part
from loramux.base_model.projection import Projection
from loramux.base_model.weights import Dense
from loramux.kernels.ops import select_gemms


class GatedAttentionBlock(AttentionBlock):
    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        heads, width = self.part.heads, self.part.head_dim
        gates = y[:, : 2 * heads * width].unflatten(1, (heads, 2, width))[:, :, 1]
        return step.ops.kernels.gate(attended, gates, False)


@dataclass(frozen=True)
class GatedSharedBlock(SparseBlock):
    gate: Projection

    def share(self, shared: MlpBlock, x: Tensor, step: Step) -> Output:
        opening = step.ops.finish(*step.linear(x, self.gate))
        y = step.ops.finish(*super().share(shared, x, step))
        return Output(None, step.ops.kernels.gate(y[:, None], opening[:, None], False))


def load_gated_shared(part: GatedShared, loading: Loading) -> GatedSharedBlock:
    assert loading.mixture
    gate = loading.projections[-1]
    if gate.fp8_input:  # no FP8 GEMM is one column wide
        weight = Dense(loading.checkpoint.table(part.gate, loading.dtype, loading.device))
        gate = replace(gate, matmul=weight.matmul(select_gemms(loading.device), None, loading.dtype), fp8_input=False)
    return GatedSharedBlock(loading.mixture, load_mlp(part.sparse.each, loading), gate)


QWEN3_5_LOADERS: dict[type[Part], Callable[[Any, Loading], Block]] = {
    DeltaNet: DeltaNetBlock,
    GatedAttention: partial(load_attention, kind=GatedAttentionBlock),
    GatedShared: load_gated_shared,
}
