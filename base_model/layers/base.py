"""`Layer`, the base of all layers, and what a layer is built from and run on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackendSpec
from loramux.base_model.layers.kv_cache import LayerState
from loramux.base_model.linear import FusedMoE, Linear
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.layers import RopeSpec
from loramux.kernels.operands import Product


class LoadContext(NamedTuple):
    """What a layer is built from, beside its spec."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    fp8_cache: bool
    number: int  # its place in `Decoder.layers`
    linears: list[Linear]  # of its spec, but for a router's and its experts'
    moe: FusedMoE | None = None


class ForwardBatch(NamedTuple):
    """The tensors of one forward pass: its tokens, and the KV cache and recurrent state that they read and write."""

    embedded: Tensor  # [tokens, hidden]
    hidden: Tensor  # [tokens, hidden]: the result, before the final norm
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32
    window_slots: Tensor  # the same, in the pages of layers with a window
    ids: Tensor  # [tokens] int64: those past the base's vocabulary count as its last
    cos_sin_caches: dict[RopeSpec, Tensor]
    states: dict[int, Tensor]  # by the number of the layer that declares it
    buffers: "ActivationBuffers"
    recurrent: Mapping[int, tuple[Tensor, ...]] = MappingProxyType({})  # as `states`, which has the paged ones

    def first(self, tokens: int) -> "ForwardBatch":
        return self._replace(**{name: getattr(self, name)[:tokens] for name in self._fields[:6]})

    def buffer(self, name: str, *shape: int) -> Tensor:
        """[tokens, *shape] at a fixed address, shared by all layers, and finite in rows that nothing writes."""
        return self.buffers[name, shape][: len(self.hidden)]

    def tapped(self, number: int) -> Tensor:
        """[tokens, hidden]: the residual stream as that layer left it, if it is among `Decoder.taps`."""
        return self.buffer(f"tap {number}", self.hidden.shape[1])


@dataclass
class ActivationBuffers:
    """Activations at fixed addresses, which attention backends can read between piecewise CUDA graphs.

    Each is made when a layer first asks for it, which on a GPU is before any graph is captured.
    """

    like: Tensor  # with as many rows as the largest step
    _made: dict[tuple[str, tuple[int, ...]], Tensor] = field(default_factory=dict)

    def __getitem__(self, key: tuple[str, tuple[int, ...]]) -> Tensor:
        if key not in self._made:
            self._made[key] = self.like.new_zeros(len(self.like), *key[1])
        return self._made[key]


# (backend spec, *arguments): runs that attention backend. A piecewise CUDA graph is cut here, so pass only buffers.
Attend = Callable[..., None]


class Step(NamedTuple):
    """The arguments that every layer of one forward pass gets."""

    batch: ForwardBatch
    ops: LayerOps
    attend: Attend

    def linear(self, x: Tensor, linear: Linear) -> "LayerOutput":
        return LayerOutput(linear, linear.matmul(self.ops.input_for(x, linear)))


class LayerOutput(NamedTuple):
    """What a layer adds to the residual stream, with the linear layer that gave it if `ops` has yet to finish it."""

    prev: Linear | None
    y: Product


AllReduce = Callable[[LayerOutput], LayerOutput]  # from one rank's term to the sum over all ranks


class Layer:
    """One residual branch with its weights, such as attention or an MLP. A decoder layer consists of two or more."""

    state: LayerState | None = None  # what it keeps for each sequence
    backend_specs: tuple[AttentionBackendSpec, ...] = ()  # those that it passes to `Step.attend`
    window: int | None = None  # that of the pages which they read
    rope: RopeSpec | None = None
    rowwise = False  # whether it reads only each row's own `last` and hidden state, so can run on some rows alone

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        """Add `last` to the residual stream, which fuses with this layer's norm, and return this layer's own."""
        raise NotImplementedError

    def forward_part(self, last: LayerOutput, step: Step, all_reduce: AllReduce) -> LayerOutput:
        """As `forward`, for a layer that is divided among ranks. Override it if their outputs do not just add up.

        It adds nothing but `last` to the residual stream itself, as that may be a copy.
        """
        return all_reduce(self.forward(last, step))


class MixerLayer(Layer):
    """A layer whose rows read their sequence's earlier ones, and which ends in an output GEMM."""

    out: Linear

    def forward(self, last: LayerOutput, step: Step) -> LayerOutput:
        return step.linear(self.mix(last, step), self.out)

    def mix(self, last: LayerOutput, step: Step) -> Tensor:
        """All but the output GEMM, whose input it returns. A subclass overrides this, and not `forward`."""
        raise NotImplementedError
