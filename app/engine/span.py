"""A span, the unit of work that the scheduler hands to the runner, and the arithmetic of pages."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from loramux.app.common.messages import PAGE_SIZE as PAGE_SIZE
from loramux.app.common.messages import PlacedImage

if TYPE_CHECKING:
    PageIds = array[int]
    TokenIds = Sequence[int]
else:  # spans are sent to the other ranks, and msgspec reads their annotations
    PageIds = TokenIds = array


class SpanState(NamedTuple):
    """The slots of a span's recurrent state, counted from 1. A state is in `even` after an even number of tokens."""

    even: int = 0
    odd: int = 0  # the same, unless the span may have to run again
    resume: int = 0  # a snapshot that holds the state before the span instead
    fork: int = 0  # gets the state after the span's first `fork_tokens`
    fork_tokens: int = 0


NO_STATE = SpanState()


class Span(NamedTuple):
    """A run of one sequence's tokens in a step. Positions before `start` are in its pages already."""

    tokens: TokenIds | None  # None: it decodes, and the device has its last token and any draft tokens, in `Carried`
    start: int
    length: int
    wanted: int  # how many of its last rows' hidden states to return
    pages: PageIds  # of type "i", covering at least start + length positions. Page 0 is never given out
    window_pages: PageIds  # as `pages`, but those before the window of `start` are no longer its own
    state: SpanState = NO_STATE
    request_slot: int = 0  # below `max_running`
    adapter: str | None = None  # the key of an adapter that is on the device
    adapter_start: int = 0  # the first position that the adapter acts on
    long: bool = False  # for LongRoPE: its sequence is past the short context, though `start` may not be
    dp_rank: int = 0  # with data-parallel attention, the rank whose pages and states these are
    images: Sequence[PlacedImage] = ()  # all of its sequence's
    slack: int = 0  # draft rows in flight. `start` takes them all to be right, and the device moves it back
    replay: int = 0  # those, or the last step's right ones once they are known. A recurrent state has yet to take them
    first_carried: int = 0  # which of its request slot's carried tokens it begins with


def decodes(span: Span) -> bool:
    """Or else it is a chunk of a prompt."""
    return span.tokens is None or span.length == 1


def split_drafts(spans: list[Span]) -> list[Span]:
    """With each draft token as a span of its own."""
    split: list[Span] = []
    for span in spans:
        if span.tokens is None and span.length > 1:
            split += [
                span._replace(start=span.start + n, length=1, wanted=1, first_carried=n) for n in range(span.length)
            ]
        else:
            split.append(span)
    return split


def dummy_span(length: int, wanted: int) -> Span:
    """One that writes only to page 0."""
    pages = array("i", [0] * pages_for(length))
    return Span([0] * length, 0, length, wanted, pages, pages)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def window_reach(window: int) -> int:
    """The most pages that hold a token's window and a page's worth of tokens after it."""
    return pages_for(window) + 2
