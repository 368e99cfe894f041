"""What a backend is given, and what it gives."""

from typing import NamedTuple, Protocol

from loramux.base_model.joints import Joints
from loramux.lora.pool import Resident


class Rows(NamedTuple):
    """Consecutive rows of a step that have the same adapter, or none."""

    start: int
    end: int
    resident: Resident | None


class Capacity(NamedTuple):
    """The largest step."""

    tokens: int
    runs: int
    rank: int


class Backend(Protocol):
    capturable: bool  # whether a CUDA graph of its joints serves every later step of that size

    def prepare(self, runs: list[Rows], tokens: int, captured: bool) -> Joints:
        """The joints for a step that is padded to so many tokens. Those of a captured size serve every such step."""
