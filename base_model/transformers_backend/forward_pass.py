"""`ForwardPass`: what transformers' model calls back into, in place of its embedding, GEMMs, attention and head."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from loramux.base_model.layers.base import Step
from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.transformers_backend.attention import Angles, PagedAttention
from loramux.base_model.transformers_backend.rotation import cos_sin_table, replaced

ATTENTION = "loramux"  # our name in transformers' attention interface. It has no mask function, so none is made
# A model passes no arguments of ours on to its linear layers, so they find the pass here.
CURRENT: ContextVar["ForwardPass"] = ContextVar("forward_pass")


class ForwardPass:
    """One step, which the model sees as a single sequence of all its rows. The check at the start has subclasses."""

    own_norms = False  # whether the model runs its own code even for those that ours can stand in for

    def __init__(self, step: Step, layers: Sequence[PagedAttention] = (), rope_file: ModuleType | None = None) -> None:
        """The RoPE function of `rope_file` is left to attention."""
        self.step, self._layers, self._rope_file = step, iter(layers), rope_file
        self._angles = self._no_angles = Angles.none(step.batch)
        self._tables: dict[tuple[int, int], tuple[Angles, Any]] = {}  # by the ids of tensors, which it keeps alive
        self._shared_input: Tensor | None = None  # of the last merged GEMM
        self._unclaimed: dict[tuple[int, int], Tensor] = {}  # its slices, by the linear layer's index and their place

    def call(self, model: Any, **arguments: Any) -> Any:
        token = CURRENT.set(self)
        try:
            with replaced(self._rope_file, _rope_forward):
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

    def slice_of(self, spec: LinearSpec, place: int, x: Tensor, product: Callable[[], Tensor]) -> Tensor:
        """One module's columns of a merged GEMM's `product`, which is made only once if all are given the same x."""
        if x is not self._shared_input or (spec.index, place) not in self._unclaimed:
            parts = product().split_with_sizes(spec.widths, 1)
            self._shared_input, self._unclaimed = x, {(spec.index, n): part for n, part in enumerate(parts)}
        return self._unclaimed.pop((spec.index, place))

    def rotate(self, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Gives the queries and keys back as they are. The next call of attention rotates them."""
        q, k, cos, sin = arguments
        if (key := (id(cos), id(sin))) not in self._tables:
            self._tables[key] = self._no_angles._replace(cos_sin=cos_sin_table(cos, sin)), (cos, sin)
        self._angles, _ = self._tables[key]
        return q, k

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """[1, rows, heads, width], from [1, heads, rows, width]. Each call of a pass has a layer of its own."""
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        angles, self._angles = self._angles, self._no_angles
        return next(self._layers).attend(q, k, v, self.step, angles)[None]

    def head(self, hidden: Tensor) -> Tensor:
        """The engine runs the head later, on the rows that need it. So the model gets logits with no columns."""
        self.step.batch.hidden.copy_(hidden[0])
        return hidden[..., :0]


def _rope_forward(own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Another thread may run a model of the same file meanwhile."""
    current = CURRENT.get(None)
    return current.rotate(own, *arguments, **named) if current else own(*arguments, **named)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return CURRENT.get().attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(ATTENTION, attention_forward)
