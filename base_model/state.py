"""What a block keeps between steps, and the readers that are planned over it once a step."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata


def workspace_bytes(seats: int) -> int:
    """FlashInfer keeps partial results for every row of a graph. The widest heads that we serve need this much."""
    return (384 << 20) * -(-seats // 256)


class Paged(NamedTuple):
    """Something for each token, held as [halves, pages, page size, *token]."""

    halves: int
    token: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None  # how many of the last tokens are read

    def shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return self.halves, pages, page_size, *self.token

    def page_bytes(self, page_size: int) -> int:
        return math.prod(self.shape(1, page_size)) * self.dtype.itemsize


class Recurrent(NamedTuple):
    """Something for each sequence, held in tensors of [slots, *shape]. `AttentionMetadata.states` names a step's slots."""

    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape and type of each

    @property
    def slot_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors)


State = Paged | Recurrent


@dataclass
class Room:
    """What the engine gives to all readers."""

    pages: Tensor  # the fixed buffer that every step's `AttentionMetadata.pages` starts
    page_size: int
    tokens: int  # of the largest step
    seats: int  # the most sequences in one
    ordered: bool = False  # as for the Decoder
    _shared: list[Tensor] = field(default_factory=list)

    @property
    def workspace(self) -> Tensor:
        """Readers run one after another, so they share it."""
        if not self._shared:
            self._shared.append(self.pages.new_zeros(workspace_bytes(self.seats), dtype=torch.uint8))
        return self._shared[0]


class Reader(Protocol):
    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """With `fixed`, all rows decode, and a CUDA graph of so many rows can replay the calls that follow."""

    @property
    def run(self) -> Callable[..., None]:
        """Writes its result into an argument. Rows past the planned ones are left alone."""


class Reading(Protocol):
    """Describes a reader. Blocks whose readings are equal share one."""

    def start(self, room: Room) -> Reader: ...


class Readers:
    def __init__(self, readings: Iterable[tuple[Reading, int | None]], room: Room, window_pages: Tensor) -> None:
        """Each reading comes with its block's window. One that has a window reads `window_pages` instead."""
        windows, in_window = dict(readings), replace(room, pages=window_pages)
        self._readers = {reading: reading.start(in_window if window else room) for reading, window in windows.items()}
        self._windows = list(windows.values())

    def plan(self, metadata: AttentionMetadata, in_window: AttentionMetadata, fixed: bool = False) -> None:
        for reader, window in zip(self._readers.values(), self._windows, strict=True):
            reader.plan(in_window if window else metadata, fixed)

    def __call__(self, reading: Reading, *arguments: Any) -> None:
        self._readers[reading].run(*arguments)
