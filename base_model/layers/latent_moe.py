"""Nemotron 3's MoE, whose routed experts work on a narrower projection of the hidden state."""

from dataclasses import dataclass

from torch import Tensor

from loramux.base_model.layers.base import AllReduce, LayerOutput, LoadContext, Step
from loramux.base_model.layers.mlp import load_mlp
from loramux.base_model.layers.moe import MoELayer
from loramux.base_model.linear import Linear
from loramux.base_model.models.nemotron_h import LatentMoESpec


@dataclass(frozen=True)
class LatentMoELayer(MoELayer):
    narrow: Linear
    widen: Linear

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        assert self.shared
        x = step.ops.add_norm(*last, step.batch.hidden, self.moe.router).values
        step.batch.hidden.add_(self._routed(x, step, lambda whole: whole))
        return self.share(self.shared, x, step)

    def forward_part(self, last: LayerOutput, step: Step, all_reduce: AllReduce) -> LayerOutput:
        assert self.shared
        x = step.ops.add_norm(*last, step.batch.hidden, self.moe.router).values
        routed = self._routed(x, step, all_reduce)
        return LayerOutput(None, routed.add_(step.ops.finish(*all_reduce(self.share(self.shared, x, step)))))

    def _routed(self, x: Tensor, step: Step, all_reduce: AllReduce) -> Tensor:
        ops = step.ops
        latent = ops.finish(*step.linear(x, self.narrow))
        part = LayerOutput(None, ops.moe(self.moe, latent, ops.input_for(x, self.moe.router).values))
        return ops.finish(*step.linear(ops.finish(*all_reduce(part)), self.widen))


def load_latent_moe(spec: LatentMoESpec, context: LoadContext) -> LatentMoELayer:
    assert context.moe and spec.sparse.shared
    return LatentMoELayer(context.moe, load_mlp(spec.sparse.shared, context), *context.linears[-2:])
