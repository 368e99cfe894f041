"""The first attention of an EAGLE-3 head."""

from dataclasses import dataclass, replace

from loramux.base_model.layers.attention import AttentionLayer
from loramux.base_model.layers.base import LayerOutput, Step
from loramux.base_model.specs.layers import AttentionSpec
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.operands import Input, values_of


@dataclass(frozen=True)
class EagleAttentionSpec(AttentionSpec):
    """Its input is twice as wide as the residual stream, and comes normalized."""

    def linear_specs(self) -> list[LinearSpec]:
        qkv, out = super().linear_specs()
        return [replace(qkv, inputs=2 * self.hidden, norm=None), out]


class EagleAttentionLayer(AttentionLayer):
    def qkv_input(self, last: LayerOutput, step: Step) -> Input:
        return step.ops.input_for(values_of(last.y), self.qkv)
