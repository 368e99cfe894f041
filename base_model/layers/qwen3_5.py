"""Qwen3.5's gates on attention and on the shared expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from loramux.base_model.layers.attention import AttentionLayer, load_attention
from loramux.base_model.layers.base import Layer, LayerOutput, LoadContext, Step
from loramux.base_model.layers.gdn import GDNLayer, GroupedGDNLayer
from loramux.base_model.layers.mlp import MlpLayer, load_mlp
from loramux.base_model.layers.moe import MoELayer
from loramux.base_model.linear import Linear
from loramux.base_model.models.qwen3_5 import GatedAttentionSpec, GatedMoESpec, GDNSpec, GroupedGDNSpec
from loramux.base_model.quantization.weights import Dense
from loramux.base_model.specs.layers import LayerSpec
from loramux.kernels.ops import Gemms


class GatedAttentionLayer(AttentionLayer):
    def merged(self, attended: Tensor, y: Tensor, step: Step) -> Tensor:
        heads, width = self.spec.heads, self.spec.head_dim
        gates = y[:, : 2 * heads * width].unflatten(1, (heads, 2, width))[:, :, 1]
        return step.ops.kernels.gate(attended, gates, False)


@dataclass(frozen=True)
class GatedMoELayer(MoELayer):
    gate: Linear

    def share(self, shared: MlpLayer, x: Tensor, step: Step) -> LayerOutput:
        opening = step.ops.finish(*step.linear(x, self.gate))
        y = step.ops.finish(*super().share(shared, x, step))
        return LayerOutput(None, step.ops.kernels.gate(y[:, None], opening[:, None], False))


def load_gated_moe(spec: GatedMoESpec, context: LoadContext) -> GatedMoELayer:
    assert context.moe
    gate = context.linears[-1]
    if gate.fp8_input:  # no FP8 GEMM is one column wide
        weight = Dense(context.checkpoint.table(spec.gate, context.dtype, context.device))
        gate = replace(gate, matmul=weight.matmul(Gemms(), None, context.dtype), fp8_input=False)
    return GatedMoELayer(context.moe, load_mlp(spec.sparse.each, context), gate)


QWEN3_5_LOADERS: dict[type[LayerSpec], Callable[[Any, LoadContext], Layer]] = {
    GDNSpec: GDNLayer,
    GroupedGDNSpec: GroupedGDNLayer,
    GatedAttentionSpec: partial(load_attention, kind=GatedAttentionLayer),
    GatedMoESpec: load_gated_moe,
}
