"""What a block keeps between steps, and the readers that are planned over it once a step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loramux.kernels.attention_reference import Sequences

WORKSPACE_BYTES = 384 << 20


class Paged(NamedTuple):
    """Something for each token, held as [halves, pages, page size, *token]."""

    halves: int
    token: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None  # how many of the last tokens are read

    def shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return self.halves, pages, page_size, *self.token


State = Paged


@dataclass
class Room:
    """What the engine gives to all readers."""

    pages: Tensor  # the fixed buffer that every step's `Sequences.pages` starts
    page_size: int
    tokens: int  # of the largest step

    @cached_property
    def workspace(self) -> Tensor:
        """Readers run one after another, so they share it."""
        return self.pages.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)


class Reader(Protocol):
    def plan(self, sequences: Sequences, fixed: bool) -> None:
        """With `fixed`, all rows decode, and a CUDA graph of so many rows can replay the calls that follow."""

    @property
    def run(self) -> Callable[..., None]:
        """Writes its result into an argument. Rows past the planned ones are left alone."""


class Reading(Protocol):
    """Describes a reader. Blocks whose readings are equal share one."""

    def start(self, room: Room) -> Reader: ...


class Readers:
    def __init__(self, readings: Iterable[Reading], room: Room) -> None:
        self._readers = {reading: reading.start(room) for reading in dict.fromkeys(readings)}

    def plan(self, sequences: Sequences, fixed: bool = False) -> None:
        for reader in self._readers.values():
            reader.plan(sequences, fixed)

    def __call__(self, reading: Reading, *arguments: Any) -> None:
        self._readers[reading].run(*arguments)
