"""A block is a part of a layer with its weights: it reads the hidden state, and gives what is to be added to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.experts import Mixture
from loramux.base_model.ops import LayerOps
from loramux.base_model.parts import Rotary
from loramux.base_model.projection import Projection
from loramux.base_model.state import Reading, State


class Loading(NamedTuple):
    """What a block is made from, beside its part."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    fp8_cache: bool
    number: int  # its place among the decoder's blocks
    projections: list[Projection]  # of its sites, but for a router's and its experts'
    mixture: Mixture | None = None


class Batch(NamedTuple):
    """One step's tokens, and the state that they read and write."""

    embedded: Tensor  # [tokens, hidden]
    hidden: Tensor  # [tokens, hidden]: the result, before the final norm
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32
    window_slots: Tensor  # the same, in the pages of blocks with a window
    ids: Tensor  # [tokens] int64: those past the base's vocabulary count as its last
    angles: dict[Rotary, Tensor]
    states: dict[int, Tensor]  # by the number of the block that declares it
    buffers: "Buffers"
    recurrent: Mapping[int, tuple[Tensor, ...]] = MappingProxyType({})  # as `states`, which has the paged ones

    def first(self, tokens: int) -> "Batch":
        return self._replace(**{name: getattr(self, name)[:tokens] for name in self._fields[:6]})

    def buffer(self, name: str, *shape: int) -> Tensor:
        """[tokens, *shape] at a fixed address, shared by all blocks, and finite in rows that nothing writes."""
        return self.buffers[name, shape][: len(self.hidden)]


@dataclass
class Buffers:
    """Each is made when a block first asks for it, which on a GPU is before any graph is captured."""

    like: Tensor  # with as many rows as the largest step
    _made: dict[tuple[str, tuple[int, ...]], Tensor] = field(default_factory=dict)

    def __getitem__(self, key: tuple[str, tuple[int, ...]]) -> Tensor:
        if key not in self._made:
            self._made[key] = self.like.new_zeros(len(self.like), *key[1])
        return self._made[key]


Read = Callable[..., None]  # (reading, *arguments): calls that reader. A graph may be cut here, so pass only buffers


class Step(NamedTuple):
    batch: Batch
    ops: LayerOps
    read: Read

    def linear(self, x: Tensor, linear: Projection) -> "Output":
        return Output(linear, linear.matmul(self.ops.input_for(x, linear)))


class Output(NamedTuple):
    """What is to be added to the hidden state, with its projection if that has yet to be finished."""

    prev: Projection | None
    y: Tensor


class Block:
    state: State | None = None  # what it keeps for each sequence
    readings: tuple[Reading, ...] = ()  # those that it passes to `Step.read`
    window: int | None = None  # that of the pages which they read
    rotary: Rotary | None = None

    def run(self, last: Output, step: Step) -> Output:
        raise NotImplementedError
