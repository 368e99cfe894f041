"""Which rows use which adapter. That is always a list of `Segment`: for the embedding, the decoder and the head."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from loramux.app.engine.span import Span, decodes
from loramux.app.engine.transfer import upload
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.pool import AdapterPool, Resident


class HiddenStates(NamedTuple):
    """Rows of the decoder's output, before the final norm."""

    values: Tensor  # [rows, hidden]
    segments: Sequence[Segment] = ()  # only of the adapters that change the final norm or the head

    def select(self, rows: Sequence[int]) -> "HiddenStates":
        """Those rows, in that order."""
        if len(rows) == len(self.values) and list(rows) == list(range(len(rows))):
            return self
        turns = [n for n in range(1, len(rows)) if rows[n] < rows[n - 1]] if self.segments else []
        segments = [
            Segment(bisect_left(rows, start, *rising), bisect_left(rows, end, *rising), own)
            for rising in pairwise([0, *turns, len(rows)])
            for start, end, own in self.segments
        ]
        values = self.values.index_select(0, upload(np.array(rows), self.values.device))
        return HiddenStates(values, [each for each in segments if each.start < each.end])


def active_adapter(span: Span) -> str | None:
    """The key of the adapter that acts on any of the span's tokens."""
    return span.adapter if span.start + span.length > span.adapter_start else None


def row_order(span: Span) -> tuple[bool, str]:
    """The decoder's rows have the decoding spans first, and each adapter's together."""
    return not decodes(span), active_adapter(span) or ""


def decoder_segments(spans: Iterable[Span], pool: AdapterPool, row: int = 0) -> list[Segment]:
    """For all the tokens of spans that are in `row_order`, from that row on."""
    segments: list[Segment] = []
    for span in spans:
        end = row + span.length
        split = min(row + max(span.adapter_start - span.start, 0), end) if span.adapter else end
        if row < split:
            _extend(segments, row, split, None)
        if span.adapter and split < end:
            _extend(segments, split, end, pool[span.adapter])
        row = end
    return segments


def wanted_segments(spans: Iterable[Span], pool: AdapterPool) -> list[Segment]:
    """For only the rows that the spans want, in the spans' order."""
    ends = (span._replace(start=span.start + span.length - span.wanted, length=span.wanted) for span in spans)
    return decoder_segments(ends, pool)


def head_segments(spans: list[Span], pool: AdapterPool, adapters: Iterable[str]) -> list[Segment]:
    """For the rows that the spans want. `adapters` has at least the keys that they name."""
    segments, end = [], 0
    if changing := {key: pool[key] for key in adapters if pool[key].layout.changes_embedding_or_head}:
        for span in spans:
            end += span.wanted
            rows = min(span.wanted, span.start + span.length - span.adapter_start)
            if rows > 0 and span.adapter in changing:
                segments.append(Segment(end - rows, end, changing[span.adapter]))
    return segments


def _extend(segments: list[Segment], start: int, end: int, resident: Resident | None) -> None:
    joined = segments and segments[-1].resident is resident
    segments.append(Segment(segments.pop().start if joined else start, end, resident))
