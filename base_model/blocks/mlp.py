"""The gated MLP, dense or as a mixture of experts."""

from dataclasses import dataclass

from torch import Tensor

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.experts import Mixture
from loramux.base_model.parts import Mlp, Sparse
from loramux.base_model.projection import Projection
from loramux.base_model.variants import VariantJoints
from loramux.kernels.operands import Input
from loramux.kernels.streams import for_shared_experts, fork, rejoin


@dataclass(frozen=True)
class MlpBlock(Block):
    gate_up: Projection
    down: Projection

    def run(self, last: Output, step: Step) -> Output:
        return self.multiply(step.joints.add_norm(*last, step.batch.hidden, self.gate_up), step)

    def multiply(self, x: Input, step: Step) -> Output:
        y = self.gate_up.multiply(x, step.kernels)
        return Output(self.down, self.down.multiply(step.joints.activate(self.gate_up, y, self.down), step.kernels))


@dataclass(frozen=True)
class SparseBlock(Block):
    mixture: Mixture
    shared: MlpBlock | None

    def run(self, last: Output, step: Step) -> Output:
        joints, hidden = step.joints, step.batch.hidden
        assert isinstance(joints, VariantJoints)
        x = joints.add_norm(*last, hidden, self.mixture.router).values
        if not self.shared:
            return Output(None, joints.mix(self.mixture, x))
        meanwhile = fork(side := for_shared_experts(x))
        hidden.add_(joints.mix(self.mixture, x))
        with meanwhile:
            shared = self.share(self.shared, x, step)
        rejoin(side)
        return shared

    def share(self, shared: MlpBlock, x: Tensor, step: Step) -> Output:
        return shared.multiply(step.joints.feed(x, shared.gate_up), step)


def load_mlp(part: Mlp, loading: Loading) -> MlpBlock:
    return MlpBlock(*loading.projections)


def load_sparse(part: Sparse, loading: Loading) -> SparseBlock:
    assert loading.mixture
    return SparseBlock(loading.mixture, load_mlp(part.shared, loading) if part.shared else None)
