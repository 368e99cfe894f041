"""The gated MLP, dense or as a mixture of experts."""

from dataclasses import dataclass, field

from torch import Tensor

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.experts import Mixture
from loramux.base_model.parts import Mlp, Sparse
from loramux.base_model.projection import Projection
from loramux.kernels.operands import Activation, Input
from loramux.kernels.streams import for_shared_experts, fork, rejoin


@dataclass(frozen=True)
class MlpBlock(Block):
    gate_up: Projection
    down: Projection
    activation: Activation = "silu"

    def run(self, last: Output, step: Step) -> Output:
        return self.multiply(step.ops.add_norm(*last, step.batch.hidden, self.gate_up), step)

    def multiply(self, x: Input, step: Step) -> Output:
        activated = step.ops.activate(self.gate_up, self.gate_up.matmul(x), self.activation, self.down)
        return Output(self.down, self.down.matmul(activated))


@dataclass(frozen=True)
class SparseBlock(Block):
    """Routed experts, and perhaps shared ones, which run beside them on another stream."""

    mixture: Mixture
    shared: MlpBlock | None
    sharded: bool = field(default=False, kw_only=True)  # its output is one rank's part, so must hold both kinds

    def run(self, last: Output, step: Step) -> Output:
        ops, hidden = step.ops, step.batch.hidden
        x = ops.add_norm(*last, hidden, self.mixture.router).values
        if not self.shared:
            return Output(None, ops.moe(self.mixture, x, x))
        meanwhile = fork(side := for_shared_experts(x))
        routed = ops.moe(self.mixture, x, x)
        if not self.sharded:
            hidden.add_(routed)
        with meanwhile:
            shared = self.share(self.shared, x, step)
        rejoin(side)
        return Output(None, ops.finish(*shared).add_(routed)) if self.sharded else shared

    def share(self, shared: MlpBlock, x: Tensor, step: Step) -> Output:
        return shared.multiply(step.ops.input_for(x, shared.gate_up), step)


def load_mlp(part: Mlp, loading: Loading) -> MlpBlock:
    gate_up, down, *_ = loading.projections
    return MlpBlock(gate_up, down, loading.checkpoint.config.family.activation)


def load_sparse(part: Sparse, loading: Loading) -> SparseBlock:
    assert loading.mixture
    return SparseBlock(loading.mixture, load_mlp(part.shared, loading) if part.shared else None)
