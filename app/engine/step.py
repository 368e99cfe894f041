"""A step is plain data: what the scheduler hands to the runner."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from loramux.app.messages import PAGE_SIZE as PAGE_SIZE


class Span(NamedTuple):
    """A run of one sequence's tokens. Positions before `start` are in its pages already."""

    tokens: Sequence[int] | None  # None: the one token in `Runner.last_tokens[seat]`, which the host has not seen yet
    start: int
    length: int
    pages: "array[int]"  # of type "i", covering at least start + length positions. Page 0 is never given out
    seat: int  # below `max_running`
    adapter: str | None  # the key of an adapter that is on the device
    adapter_start: int  # the first position that the adapter acts on
    wanted: int  # how many of its last rows' hidden states to return
    long: bool = False  # for LongRoPE: its sequence is past the short context, though `start` may not be
