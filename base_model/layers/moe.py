"""The mixture-of-experts (MoE) layer, in place of an MLP."""

from dataclasses import dataclass

from torch import Tensor

from loramux.base_model.layers.base import AllReduce, Layer, LayerOutput, LoadContext, Step
from loramux.base_model.layers.mlp import MlpLayer, load_mlp
from loramux.base_model.linear import FusedMoE
from loramux.base_model.specs.layers import MoESpec
from loramux.kernels.streams import for_shared_experts, fork, rejoin


@dataclass(frozen=True)
class MoELayer(Layer):
    """Routed experts, and perhaps shared ones, which run beside them on another stream."""

    moe: FusedMoE
    shared: MlpLayer | None
    rowwise = True

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        return self._run(last, step, whole=True)

    def forward_part(self, last: LayerOutput, step: Step, all_reduce: AllReduce) -> LayerOutput:
        return all_reduce(self._run(last, step, whole=False))

    def _run(self, last: LayerOutput, step: Step, whole: bool) -> LayerOutput:
        """One rank's part of the routed experts cannot go straight to the residual stream, as their whole does."""
        ops, hidden = step.ops, step.batch.hidden
        x = ops.add_norm(*last, hidden, self.moe.router).values
        if not self.shared:
            return LayerOutput(None, ops.moe(self.moe, x, x))
        meanwhile = fork(side := for_shared_experts(x))
        routed = ops.moe(self.moe, x, x)
        if whole:
            hidden.add_(routed)
        with meanwhile:
            shared = self.share(self.shared, x, step)
        rejoin(side)
        return shared if whole else LayerOutput(None, ops.finish(*shared).add_(routed))

    def share(self, shared: MlpLayer, x: Tensor, step: Step) -> LayerOutput:
        return shared.multiply(step.ops.input_for(x, shared.gate_up), step)


def load_moe(spec: MoESpec, context: LoadContext) -> MoELayer:
    assert context.moe
    return MoELayer(context.moe, load_mlp(spec.shared, context) if spec.shared else None)
