"""`ForwardPass`: what transformers' model calls back into, in place of its embedding, GEMMs, attention and head."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from loramux.base_model.layers.base import Step
from loramux.base_model.transformers_backend.attention import PagedAttention

ATTENTION = "loramux"  # our name in transformers' attention interface. It has no mask function, so none is made
# A model passes no arguments of ours on to its linear layers, so they find the pass here.
CURRENT: ContextVar["ForwardPass"] = ContextVar("forward_pass")


class ForwardPass:
    """One step, which the model sees as a single sequence of all its rows. The check at the start has subclasses."""

    def __init__(self, step: Step, layers: Sequence[PagedAttention] = ()) -> None:
        self.step, self._layers = step, iter(layers)

    def call(self, model: Any, **arguments: Any) -> Any:
        token = CURRENT.set(self)
        try:
            return model(input_ids=self.step.batch.ids[None], **arguments)
        finally:
            CURRENT.reset(token)

    def run(self, model: Any) -> Any:
        """At the batch's positions, and with no cache of the model's own."""
        return self.call(model, position_ids=self.step.batch.positions[None].long(), use_cache=False)

    def embed(self, ids: Tensor) -> Tensor:
        """The engine has looked the tokens up already, each with its adapter."""
        return self.step.batch.embedded[None]

    def compute(self, path: str, inputs: tuple[Tensor, ...], outputs: int, function: Callable[[], Tensor]) -> Tensor:
        """The [rows, outputs] that a linear layer or some experts make of these inputs, which `function` computes."""
        return function()

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """[1, rows, heads, width], from [1, heads, rows, width]. Each call of a pass has a layer of its own."""
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return next(self._layers).attend(q, k, v, self.step)[None]

    def head(self, hidden: Tensor) -> Tensor:
        """The engine runs the head later, on the rows that need it. So the model gets logits with no columns."""
        self.step.batch.hidden.copy_(hidden[0])
        return hidden[..., :0]


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return CURRENT.get().attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(ATTENTION, attention_forward)
