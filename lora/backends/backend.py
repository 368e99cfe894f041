"""What a LoRA backend is given, and what it gives."""

from typing import NamedTuple, Protocol

from loramux.base_model.ops import LayerOps
from loramux.lora.pool import Resident


class Segment(NamedTuple):
    """Consecutive rows of a step that have the same adapter, or none."""

    start: int
    end: int
    resident: Resident | None


class Capacity(NamedTuple):
    """The largest step."""

    tokens: int
    segments: int
    rank: int


class LoraBackend(Protocol):
    capturable: bool  # whether a CUDA graph of its operations serves every later step of that size

    def prepare(self, segments: list[Segment], tokens: int) -> LayerOps:
        """The operations of a step that is padded to so many tokens."""
