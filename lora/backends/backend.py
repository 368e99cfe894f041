"""The interface of a LoRA backend."""

from typing import NamedTuple, Protocol

from loramux.base_model.ops import LayerOps
from loramux.lora.memory.pool import Resident


class Segment(NamedTuple):
    """Consecutive rows of a step that have the same adapter, or none."""

    start: int
    end: int
    resident: Resident | None


class Capacity(NamedTuple):
    """The limits of the largest step, by which a backend sizes its buffers."""

    tokens: int
    segments: int
    rank: int


class LoraBackend(Protocol):
    """Runs the LoRA shrink and expand for a batch in which each segment of rows has its own adapter."""

    capturable: bool  # whether a CUDA graph of its operations serves every later step of that size

    def prepare(self, segments: list[Segment], tokens: int) -> LayerOps:
        """The operations of a step that is padded to so many tokens."""
