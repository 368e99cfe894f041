"""The model's inputs: turns a step's spans into rows, and carries their integers to the device in one copy."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.engine.carried import Carried
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.runner.rewind import Rewinder
from loramux.app.engine.runner.segments import decoder_segments, row_order
from loramux.app.engine.span import PAGE_SIZE, Span, SpanState, decodes, pages_for, window_reach
from loramux.kernels.attention.metadata import NO_SLOT, AttentionMetadata, StateSlots
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.pool import AdapterPool

Integers = NDArray[np.int32]


class InputLayout(NamedTuple):
    """Where a step's spans lie among the decoder's rows."""

    sequences: AttentionMetadata
    in_window: AttentionMetadata  # the same without the pages that no window reaches
    segments: list[Segment]
    wanted: Tensor  # rows, in the order of the spans as they were given
    ends: list[int]  # the row after each span, in that order
    spans: list[Span]


class _Paging(NamedTuple):
    """For one kind of pages: each row's slot, and the sequences' lists."""

    slots: Integers
    pages: Integers
    device_pages: Tensor
    places: Callable[[Sequence[int]], Integers]  # of pages, in the layers' tensors

    def fill(
        self, pages: "array[int]", starts: Integers, new: Integers, rows: int, decoding: int
    ) -> tuple[AttentionMetadata, Integers]:
        """Also gives each token's position. Sequences that `pages` has nothing for are padding, and get page 0."""
        lengths, tokens = starts + new, int(new.sum())
        page_starts = np.zeros(len(starts) + 1, np.int32)
        np.cumsum(-(-lengths // PAGE_SIZE), out=page_starts[1:])
        listed = int(page_starts[-1])
        self.pages[: len(pages)], self.pages[len(pages) : listed] = self.places(pages), 0
        positions = np.arange(tokens) + np.repeat(starts - (new.cumsum() - new), new)
        page = self.pages[np.repeat(page_starts[:-1], new) + positions // PAGE_SIZE]
        self.slots[:tokens], self.slots[tokens:rows] = page * PAGE_SIZE + positions % PAGE_SIZE, 0
        metadata = AttentionMetadata(decoding, new, lengths, page_starts, self.device_pages[:listed])
        return metadata._replace(host_pages=self.pages[:listed]), positions


class InputBuffers:
    """The inputs' fixed device buffers, and their pinned twin. The caller waits for a copy before the next `fill`."""

    def __init__(
        self,
        tokens: int,
        max_running: int,
        budget: Budget,
        kv: KVMemory,
        device: torch.device,
        short_context: int | None = None,
        drafts: int = 0,
    ) -> None:
        """`drafts` is the most draft tokens of a sequence."""
        self._short_context, self._window = short_context, budget.window
        tokens = _aligned(tokens)
        self._request_slots, carried = max_running, (2 + drafts) * max_running
        self._ids_at = carried + carried % 2
        in_window = [tokens, _aligned(max_running * window_reach(budget.window) + tokens)] if budget.window else [0, 0]
        columns = _aligned(max(max_running, -(-tokens // budget.max_context)) + 1) if budget.states else 0
        pages = max_running * pages_for(budget.max_context) + tokens
        sizes = [2 * self._ids_at, 2 * tokens, tokens, tokens, tokens, 6 * columns, *in_window, tokens, pages]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # on a CPU, the same memory
        self._pages_at = sum(sizes[:-1])
        host = [part.numpy() for part in self._host.split_with_sizes(sizes)]
        parts = self._device.split_with_sizes(sizes)
        self._ids = host[1].view(np.int64)
        self._sources, self._positions, self._wanted = host[2:5]
        self.sources, self.positions, self.wanted = parts[2:5]
        self._state_table, table = host[5].reshape(6, columns), parts[5].view(6, columns)
        self._states = StateSlots(self._state_table[:5], table[:5], table[5] if drafts else None) if columns else None
        self._in_window = _Paging(host[6], host[7], parts[7], partial(kv.places, window=True))
        self._full = _Paging(host[8], host[9], parts[9], kv.places)
        self.slots, self.pages = parts[8:]
        self.window_slots, self.window_pages = parts[6:8] if budget.window else parts[8:]
        self.known = self._device[: sizes[0] + sizes[1]].view(torch.int64)  # row n's token is known[sources[n]]
        self.carried = Carried(self.known[:carried].view(-1, max_running))
        self.last_tokens = self.carried.tokens[0]
        self._rewinder = Rewinder(self.carried, self.positions) if drafts else None

    def fill(self, spans: list[Span], rows: int, pad_sequences: bool, pool: AdapterPool) -> InputLayout:
        """Lay out the spans in `row_order`, and pad to so many rows. Padding writes to page 0."""
        order = sorted(range(len(spans)), key=lambda n: row_order(spans[n]))
        ordered, pages, ends = [spans[n] for n in order], array("i"), [0] * len(spans)
        sources: list[int] = []
        for n in order:
            span, row = spans[n], len(sources)
            ends[n] = end = row + span.length
            if span.tokens is None and span.length == 1:
                sources.append(span.request_slot + span.first_carried * self._request_slots)
            elif span.tokens is None:
                sources += range(span.request_slot, span.length * self._request_slots, self._request_slots)
            else:
                self._ids[row:end] = span.tokens
                sources += range(self._ids_at + row, self._ids_at + end)
            pages += span.pages[: -(-(span.start + span.length) // PAGE_SIZE)]

        tokens = len(sources)
        padding = rows - tokens if pad_sequences else 0
        shapes = [(span.start, span.length) for span in ordered] + [(0, 1)] * padding
        starts, new = np.array(shapes, np.int32).T.copy()
        decoding = bisect_left(ordered, True, key=lambda span: not decodes(span))
        sequences, positions = self._full.fill(pages, starts, new, rows, decoding + padding)
        self._positions[: len(positions)], self._positions[len(positions) : rows] = positions, 0
        if self._states:
            sequences = sequences._replace(states=_fill_states(self._states, ordered, starts, new))
            if self._states.replays is not None:
                self._state_table[5] = 0
                self._state_table[5, :decoding] = [span.replay for span in ordered[:decoding]]
        in_window = self._fill_window(ordered, starts, new, rows, sequences.decoding) if self._window else sequences
        if (two_way := _two_way_runs(ordered)) is not None:
            sequences, in_window = sequences._replace(two_way=two_way), in_window._replace(two_way=two_way)
        if short := self._short_context:  # in the cos-sin cache, long sequences follow short ones
            long = [span.long or span.start >= short for span in ordered]
            self._positions[:tokens] += np.repeat(long, new[: len(order)]) * short
        self._sources[:tokens], self._sources[tokens:rows] = sources, 0
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
        self._wanted[: len(wanted)] = wanted
        if self._device is not self._host:
            used = slice(2 * self._ids_at, self._pages_at + int(sequences.page_starts[-1]))
            self._device[used].copy_(self._host[used], non_blocking=True)
        if rewinder := self._rewinder:
            windowed = [(in_window, self.window_slots)] if self._window else []
            rewinder.rewind(ordered[:decoding], [(sequences, self.slots), *windowed])
            sequences, in_window = (each._replace(behind=rewinder.behind) for each in (sequences, in_window))
        segments = decoder_segments(ordered, pool)
        return InputLayout(sequences, in_window, segments, self.wanted[: len(wanted)], ends, spans)

    def _fill_window(
        self, spans: list[Span], starts: Integers, new: Integers, rows: int, decoding: int
    ) -> AttentionMetadata:
        """Attention needs only distances, so to it a sequence begins with the first page that a window reaches."""
        earliest = starts - np.array([span.slack for span in spans] + [0] * (len(starts) - len(spans)), np.int32)
        firsts, ends = np.maximum(earliest - self._window + 1, 0) // PAGE_SIZE, -(-(starts + new) // PAGE_SIZE)
        pages = array("i")
        for span, first, end in zip(spans, firsts.tolist(), ends.tolist(), strict=False):
            pages += span.window_pages[first:end]
        skipped = firsts * PAGE_SIZE
        return self._in_window.fill(pages, starts - skipped, new, rows, decoding)[0]._replace(skipped=skipped)


def _fill_states(slots: StateSlots, spans: list[Span], starts: Integers, new: Integers) -> StateSlots:
    given = np.zeros((len(starts), len(SpanState._fields)), np.int32)
    given.flat[: len(spans) * given.shape[1]] = list(chain.from_iterable(span.state for span in spans))
    even, odd, resume, fork, fork_tokens = given.T
    certain, taken = starts.copy(), new.copy()  # a state follows neither draft tokens in flight nor those of this step
    if slots.replays is not None:
        certain[: len(spans)] -= np.array([span.slack for span in spans], np.int32)
        taken[: len(spans)] = [1 if span.tokens is None else span.length for span in spans]
    before = np.where(resume, resume, np.where(certain % 2, odd, even) * (starts > 0))
    after = np.where((certain + taken) % 2, odd, even)
    host = slots.host[:, : len(starts)]
    host[:4] = (
        before + NO_SLOT,
        after + NO_SLOT,
        fork + NO_SLOT,
        fork_tokens,
    )  # a SpanState has 0 for none
    np.cumsum(new, out=slots.host[4, 1 : len(starts) + 1])
    slots.host[:2, len(starts) :], slots.host[4, len(starts) :] = NO_SLOT, slots.host[4, len(starts)]
    return slots._replace(host=host.copy())


def _two_way_runs(spans: list[Span]) -> Integers | None:
    """As `AttentionMetadata.two_way`. An image's last token alone sees nothing more than it does causally."""
    runs = [
        (sequence, position - span.start, len(tokens))
        for sequence, span in enumerate(spans)
        for image in span.images
        if image.two_way
        for position, tokens in image.runs(span.start, span.start + span.length)
        if len(tokens) > 1
    ]
    return np.array(runs, np.int32) if runs else None


def _aligned(count: int) -> int:
    """Triton specializes on 16-byte alignment."""
    return -(-count // 4) * 4
