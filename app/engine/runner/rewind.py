"""Corrects a step that was planned while the draft tokens of the one before were still being verified."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.engine.carried import Carried
from loramux.app.engine.span import PAGE_SIZE, Span
from loramux.app.engine.transfer import upload
from loramux.kernels.attention.metadata import AttentionMetadata


class Rewinder:
    """Spans are planned as if all the draft tokens in flight were right. This moves them back by the wrong ones."""

    def __init__(self, carried: Carried, positions: Tensor) -> None:
        self._wrong, self._positions = carried.wrong, positions
        self.behind = torch.zeros_like(positions)  # as in `AttentionMetadata`
        self._moved = False

    def rewind(self, spans: list[Span], caches: Iterable[tuple[AttentionMetadata, Tensor]]) -> None:
        """For the decoding spans, in row order. Each kind of pages comes with its rows' slots."""
        if self._moved:
            self.behind.zero_()
        self._moved = any(span.slack for span in spans)
        if not self._moved:
            return
        layouts, slots = zip(*caches, strict=True)
        new, rows = layouts[0].new_tokens[: len(spans)], int(layouts[0].new_tokens[: len(spans)].sum())
        by_span = np.array([(span.request_slot, span.slack) for span in spans], np.int32).T
        parts = [*by_span, np.repeat(np.arange(len(spans)), new), *(_places(each, new) for each in layouts)]
        joined = upload(np.concatenate(parts, dtype=np.int32), self.behind.device)
        owners, slack, span_of, *places = joined.split_with_sizes([len(part) for part in parts])
        behind = torch.minimum(self._wrong.index_select(0, owners), slack, out=self.behind[: len(spans)])
        back = behind.index_select(0, span_of)
        self._positions[:rows] -= back
        for layout, place, out in zip(layouts, places, slots, strict=True):
            page = layout.pages.index_select(0, place.sub_(back) // PAGE_SIZE)
            torch.add(place % PAGE_SIZE, page, alpha=PAGE_SIZE, out=out[:rows])


def _places(layout: AttentionMetadata, new: NDArray[np.int32]) -> NDArray[np.int64]:
    """Of each row, among the positions of all the pages that are listed."""
    ends = layout.page_starts[: len(new)] * PAGE_SIZE + layout.lengths[: len(new)]
    places: NDArray[np.int64] = np.arange(new.sum()) + np.repeat(ends - new.cumsum(), new)
    return places
