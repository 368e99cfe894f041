"""A draft head's further passes, each of which guesses one more token for each sequence from the head's own output."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from loramux.app.engine.runner.cuda_graphs import CudaGraphs
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.span import PAGE_SIZE, pages_for
from loramux.app.engine.spec_decode.guesser import Given
from loramux.app.engine.transfer import upload
from loramux.base_model.draft_heads.head import DraftHead
from loramux.base_model.layers.attention_backend import AttentionBackends, AttentionResources
from loramux.base_model.layers.base import Attend, Step
from loramux.kernels.attention.metadata import MOST_BEHIND, AttentionMetadata

PASSES = 3  # at most, so a head guesses four tokens
NO_PAGES = array("i")


class HeadChain:
    """Only the device knows how many of a step's drafts were right, and so where each sequence goes on.

    Attention is therefore planned once, for the last pass after drafts that were all right, and `behind` moves each
    pass back from there. The KV goes where the next step's first pass will replace it. A sequence's guesses end with
    its pages. A head whose attention cannot be moved back makes no further pass.
    """

    def __init__(
        self, head: DraftHead, step: Step, resources: AttentionResources, kv: KVMemory, rows: int, context: int
    ) -> None:
        """For up to so many rows, in sequences of up to `context`. `step` and `resources` are the decoder's."""
        self._head, self._ops, self._kv, self._last_position = head, step.ops, kv, context - 1
        self._pages = resources.pages.new_zeros(rows * pages_for(context + MOST_BEHIND))
        specs = ((each, None) for layer in head.layers for each in layer.backend_specs)
        self._attention = AttentionBackends(specs, replace(resources, pages=self._pages, tokens=rows), self._pages)
        self._positions, self._behind, self._last_places, slots = (self._pages.new_zeros(rows) for _ in range(4))
        self._left = torch.zeros_like(slots)  # positions of its plan after a row's. Negative past the plan's end
        self._ids, self._features = step.batch.ids.new_zeros(rows), torch.zeros_like(step.batch.hidden[:rows])
        self._odds = torch.zeros_like(slots, dtype=torch.float32)
        self._batch = step.batch._replace(positions=self._positions, slots=slots)
        self._graphs: CudaGraphs | None = None
        self._staged = torch.get_device_module(slots.device).Event()

    def capture(self, graphs: CudaGraphs) -> None:
        def staged(rows: int) -> Callable[[Attend], None]:
            self._stage([], [], [], rows)
            return partial(self._forward, rows)

        for shape in graphs.shapes(adapted=False) if self._attention.verify else ():
            if shape.full:
                graphs.capture(shape, partial(staged, shape.rows), self._attention)
        self._graphs = graphs

    def extend(self, step: SchedulerOutput, given: Given, features: Tensor, positions: Tensor, gained: Tensor) -> None:
        """Go on from the first column of `given`, which came of the features at those positions."""
        count, depth = given.tokens.shape
        widest = max((draft.rows for draft in step.drafts.values()), default=0)
        if not (passes := min(depth - 1, PASSES, MOST_BEHIND - widest) * self._attention.verify):
            return
        pages, lengths, known = [], [], []
        for place, sequence in enumerate(step.sampled):
            drafts = step.drafts[place].rows if place in step.drafts else 0
            pages.append(own := sequence.pages if sequence.decoding and not sequence.ended else NO_PAGES)
            lengths.append(min(len(sequence.tokens) + drafts + passes, len(own) * PAGE_SIZE))
            known.append(len(sequence.tokens))
        shape = self._graphs.fit(count, decoding=True, adapted=False) if self._graphs else None
        metadata = self._stage(pages, lengths, known, shape.rows if shape else count)
        self._left[:count] -= gained
        self._ids[:count], self._features[:count], self._positions[:count] = given.tokens[:, 0], features, positions
        for n in range(1, 1 + passes):
            if features.is_cpu:  # where attention reads `behind` when it is planned
                torch.clamp(self._left, min=0, out=self._behind)
                self._attention.plan(metadata, metadata)
            if self._graphs and shape:
                self._graphs.replay(shape, self._attention)
            else:
                self._forward(count, self._attention)
            given.tokens[:, n], given.odds[:, n] = self._ids[:count], self._odds[:count]

    def _stage(self, pages: "list[array[int]]", lengths: list[int], known: list[int], rows: int) -> AttentionMetadata:
        """As if no draft token had been right. A row without pages has page 0, and is past its end at once."""
        listed, table = array("i"), np.ones((2, rows), np.int32)
        table[1] = -1
        for row, (own, length, before) in enumerate(zip(pages, lengths, known, strict=True)):
            listed += own[: pages_for(length)] or array("i", [0])
            table[:, row] = max(length, 1), length - 1 - before
        listed.extend([0] * (rows - len(pages)))
        sizes, left = table
        starts = np.append(0, np.cumsum(-(-sizes // PAGE_SIZE))).astype(np.int32)
        joined = np.concatenate([left, starts[:-1] * PAGE_SIZE + sizes - 1, self._kv.places(listed)], dtype=np.int32)
        parts = upload(joined, self._pages.device).split_with_sizes([rows, rows, len(listed)])
        self._left[:rows], self._last_places[:rows], self._pages[: len(listed)] = parts
        new = np.ones(rows, np.int32)
        metadata = AttentionMetadata(rows, new, sizes, starts, self._pages[: len(listed)], behind=self._behind)
        if self._pages.is_cuda:
            self._staged.synchronize()  # host-device sync, with the last plan's copy, whose step has finished
            self._attention.plan(metadata, metadata, fixed=True)
            self._staged.record()
        return metadata

    def _forward(self, rows: int, attend: Attend) -> None:
        """One pass, which leaves the buffers ready for the next. A row past its end writes to page 0."""
        batch, left = self._batch.first(rows), self._left[:rows]
        within = left >= 0
        place = self._last_places[:rows] - torch.clamp(left, min=0, out=self._behind[:rows])
        page = self._pages.index_select(0, place // PAGE_SIZE)
        torch.mul(page * PAGE_SIZE + place % PAGE_SIZE, within, out=batch.slots)
        batch.positions.add_(1).clamp_(max=self._last_position)
        finite = self._features[:rows].nan_to_num(0, 0, 0)  # as all of page 0 must be
        features = self._head.forward(self._ids[:rows], finite, Step(batch, self._ops, attend))
        tokens, odds = self._head.guess(features)
        self._ids[:rows], self._odds[:rows], self._features[:rows] = tokens, odds * within, features
        left -= 1
