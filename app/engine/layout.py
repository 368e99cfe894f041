"""Turns a step's spans into rows, and carries their integers to the device in one copy."""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.engine.step import PAGE_SIZE, Span
from loramux.kernels.attention_reference import Sequences


class AdapterRun(NamedTuple):
    start: int
    end: int
    key: str | None


class StepLayout(NamedTuple):
    sequences: Sequences
    runs: list[AdapterRun]
    wanted: Tensor  # rows, in the order of the spans as they were given


def acts(span: Span) -> str | None:
    """The key of the adapter that acts on any of the span's tokens."""
    return span.adapter if span.start + span.length > span.adapter_start else None


class StepBuffers:
    """Fixed device buffers, and their twin in pinned memory. The caller waits for one copy before the next `fill`."""

    def __init__(
        self, tokens: int, seats: int, pages: int, device: torch.device, short_context: int | None = None
    ) -> None:
        self._short_context = short_context
        tokens = -(-tokens // 4) * 4  # Triton specializes on 16-byte alignment
        self._seats = seats + seats % 2
        sizes = [2 * self._seats, 2 * tokens, tokens, tokens, tokens, tokens, pages]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # on a CPU, the same memory
        self._pages_at = sum(sizes[:-1])
        _, ids, *rest = (part.numpy() for part in self._host.split_with_sizes(sizes))
        self._ids = ids.view(np.int64)
        self._sources, self._positions, self._slots, self._wanted, self._pages = rest
        _, _, self.sources, self.positions, self.slots, self.wanted, self.pages = self._device.split_with_sizes(sizes)
        self.known = self._device[: sizes[0] + sizes[1]].view(torch.int64)  # row n's token is known[sources[n]]
        self.last_tokens = self.known[:seats]

    def fill(self, spans: list[Span], rows: int, pad_sequences: bool) -> StepLayout:
        """Lay out decoding spans first, each adapter's together, and pad to so many rows. Padding writes to page 0."""
        order = sorted(range(len(spans)), key=lambda n: (spans[n].length > 1, acts(spans[n]) or ""))
        pages, ends = array("i"), [0] * len(spans)
        sources: list[int] = []
        runs: list[AdapterRun] = []
        for n in order:
            span, row = spans[n], len(sources)
            ends[n] = end = row + span.length
            if span.tokens is None:
                sources.append(span.seat)
            else:
                self._ids[row:end] = span.tokens
                sources += range(self._seats + row, self._seats + end)
            pages += span.pages[: -(-(span.start + span.length) // PAGE_SIZE)]
            split = min(row + max(span.adapter_start - span.start, 0), end)
            _extend(runs, row, split, None)
            _extend(runs, split, end, span.adapter)

        tokens = len(sources)
        padding = rows - tokens if pad_sequences else 0
        pages.extend([0] * padding)
        shapes = [(spans[n].start, spans[n].length) for n in order] + [(0, 1)] * padding
        starts, new = np.array(shapes, np.int32).T.copy()
        lengths = starts + new
        page_starts = np.zeros(len(shapes) + 1, np.int32)
        np.cumsum(-(-lengths // PAGE_SIZE), out=page_starts[1:])
        self._pages[: len(pages)] = pages
        self._place(starts, new, page_starts, rows)
        if short := self._short_context:  # the angles of long sequences follow those of short ones
            long = [spans[n].long or spans[n].start >= short for n in order]
            self._positions[:tokens] += np.repeat(long, new[: len(order)]) * short
        self._sources[:tokens], self._sources[tokens:rows] = sources, 0
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
        self._wanted[: len(wanted)] = wanted
        if self._device is not self._host:
            used = slice(2 * self._seats, self._pages_at + len(pages))
            self._device[used].copy_(self._host[used], non_blocking=True)
        sequences = Sequences(int((new == 1).sum()), new, lengths, page_starts, self.pages[: len(pages)])
        return StepLayout(sequences, runs, self.wanted[: len(wanted)])

    def _place(
        self, starts: NDArray[np.int32], new: NDArray[np.int32], page_starts: NDArray[np.int32], rows: int
    ) -> None:
        tokens = int(new.sum())
        positions = np.arange(tokens) + np.repeat(starts - (new.cumsum() - new), new)
        page = self._pages[np.repeat(page_starts[:-1], new) + positions // PAGE_SIZE]
        self._positions[:tokens], self._positions[tokens:rows] = positions, 0
        self._slots[:tokens], self._slots[tokens:rows] = page * PAGE_SIZE + positions % PAGE_SIZE, 0


def _extend(runs: list[AdapterRun], start: int, end: int, key: str | None) -> None:
    if start < end:
        runs.append(AdapterRun(runs.pop().start if runs and runs[-1].key == key else start, end, key))
