"""Nemotron 3's MoE, whose routed experts work on a narrower projection of the hidden state."""

from dataclasses import dataclass

from loramux.base_model.layers.base import LayerOutput, LoadContext, Step
from loramux.base_model.layers.mlp import load_mlp
from loramux.base_model.layers.moe import MoELayer
from loramux.base_model.linear import Linear
from loramux.base_model.models.nemotron_h import LatentMoESpec


@dataclass(frozen=True)
class LatentMoELayer(MoELayer):
    narrow: Linear
    widen: Linear

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        ops, hidden, router = step.ops, step.batch.hidden, self.moe.router
        x = ops.add_norm(*last, hidden, router).values
        latent = ops.finish(*step.linear(x, self.narrow))
        routed = ops.moe(self.moe, latent, ops.input_for(x, router).values)
        hidden.add_(ops.finish(*step.linear(routed, self.widen)))
        assert self.shared
        return self.share(self.shared, x, step)


def load_latent_moe(spec: LatentMoESpec, context: LoadContext) -> LatentMoELayer:
    assert context.moe and spec.sparse.shared
    return LatentMoELayer(context.moe, load_mlp(spec.sparse.shared, context), *context.linears[-2:])
