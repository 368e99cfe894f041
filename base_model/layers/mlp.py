"""The dense MLP layer."""

from dataclasses import dataclass

from loramux.base_model.layers.base import Layer, LayerOutput, LoadContext, Step
from loramux.base_model.linear import Linear
from loramux.base_model.specs.layers import MlpSpec
from loramux.kernels.operands import Activation, Input


@dataclass(frozen=True)
class MlpLayer(Layer):
    """The gate-up GEMM, SwiGLU or GeGLU, and the down GEMM."""

    gate_up: Linear
    down: Linear
    activation: Activation = "silu"
    rowwise = True

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        return self.multiply(step.ops.add_norm(*last, step.batch.hidden, self.gate_up), step)

    def multiply(self, x: Input, step: Step) -> LayerOutput:
        activated = step.ops.activate(self.gate_up, self.gate_up.matmul(x), self.activation, self.down)
        return LayerOutput(self.down, self.down.matmul(activated))


class UngatedMlpLayer(MlpLayer):
    """Its `gate_up` is only the up GEMM."""

    def multiply(self, x: Input, step: Step) -> LayerOutput:
        y = step.ops.finish(self.gate_up, self.gate_up.matmul(x))
        return step.linear(step.ops.kernels.activate(y, self.activation, False).values, self.down)


def load_mlp(spec: MlpSpec, context: LoadContext) -> MlpLayer:
    gate_up, down, *_ = context.linears
    return (MlpLayer if spec.gated else UngatedMlpLayer)(gate_up, down, context.checkpoint.config.family.activation)
