"""The layer that adds a further level of the vision tower's results to the hidden state."""

from torch import Tensor

from loramux.base_model.layers.base import ForwardBatch, Layer, LayerOutput, LoadContext, Step
from loramux.base_model.specs.vision import DeepstackSpec


def deepstack_rows(batch: ForwardBatch, levels: int) -> Tensor:
    """[tokens, levels, hidden]. The engine fills the rows of images, and keeps the others at zero."""
    return batch.buffer("deepstack", levels, batch.hidden.shape[1])


class DeepstackLayer(Layer):
    def __init__(self, spec: DeepstackSpec, context: LoadContext) -> None:
        self.spec = spec

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        step.batch.hidden.add_(deepstack_rows(step.batch, self.spec.levels)[:, self.spec.level])
        return last
