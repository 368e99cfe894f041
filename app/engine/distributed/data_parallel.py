"""The model runner of one rank with data-parallel attention."""

from functools import cached_property, partial
from itertools import accumulate

import numpy as np
from torch import Tensor, distributed

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.distributed.tensor_parallel import TensorParallelRunner
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.cuda_graphs import BatchShape, CudaGraphs
from loramux.app.engine.runner.inputs import InputLayout
from loramux.app.engine.runner.model_runner import Forward
from loramux.app.engine.runner.segments import active_adapter, decoder_segments, row_order
from loramux.app.engine.span import Span, decodes, dummy_span, split_drafts
from loramux.app.engine.transfer import upload
from loramux.base_model.distributed.decoder import AllRows
from loramux.lora.backends.backend import Capacity, LoraBackend, Segment
from loramux.lora.backends.select import select_backend

IDLE = dummy_span(1, wanted=0)  # for a rank with nothing of its own


def make_runner(settings: EngineSettings, host: Tensor, workers: Workers | None = None) -> TensorParallelRunner:
    return (DataParallelRunner if settings.data_parallel_attention else TensorParallelRunner)(settings, host, workers)


class DataParallelRunner(TensorParallelRunner):
    """Is given the whole step, and attends to the spans whose KV is on this rank.

    Only steps that decode have graphs. In those, every rank is padded to the rows of the busiest.
    """

    def __init__(self, settings: EngineSettings, host: Tensor, workers: Workers | None) -> None:
        self._ranks = settings.tensor_parallel
        super().__init__(settings, host, workers)

    @cached_property
    def _everyones_backend(self) -> LoraBackend:
        settings, ranks = self.settings, self._ranks
        capacity = Capacity(self._most_mlp_rows(settings), 2 * (settings.max_running + ranks), settings.max_rank)
        return select_backend(settings.lora_backend, self.decoder, self.pool.arena, capacity)

    def _most_mlp_rows(self, settings: EngineSettings) -> int:
        return max(settings.max_step_tokens + self._ranks, self._ranks * settings.max_decoding)

    def _captured(self, graphs: CudaGraphs) -> list[BatchShape]:
        return [shape for shape in super()._captured(graphs) if shape.full]

    def _uncaptured(self, graphs: CudaGraphs) -> list[BatchShape]:
        longest, kinds = max(self.settings.max_step_tokens // self._ranks, 1), self._kinds_of_steps()
        shapes = [each for adapted in kinds for each in (BatchShape(longest, False, adapted), *graphs.shapes(adapted))]
        return [shape for shape in shapes if not shape.full and shape.rows <= longest]

    def _stage(self, spans: list[Span], shape: BatchShape, captured: bool) -> tuple[InputLayout, Forward]:
        """For a dummy run, in which all ranks have the same spans."""
        return self._stage_shares([spans] * self._ranks, shape, captured)

    def _stage_shares(self, shares: list[list[Span]], shape: BatchShape, captured: bool) -> tuple[InputLayout, Forward]:
        layout, own = self._upload(shares[self._rank], shape)
        starts = _starts(shares, shape, captured)
        everyones = self.decoder.ops
        if shape.adapted:
            segments: list[Segment] = []
            for share, start, end in zip(shares, starts, starts[1:], strict=False):
                segments += decoder_segments(sorted(share, key=row_order), self.pool, start)
                if segments[-1].end < end:
                    segments.append(Segment(segments[-1].end, end, None))
            everyones = self._everyones_backend.prepare(segments, starts[-1])
            if self._graphs:
                self._staged.record()
        everyone = AllRows(everyones, starts[-1], slice(starts[self._rank], starts[self._rank + 1]))
        return layout, partial(self.decoder.forward_data_parallel, self._batch.first(shape.rows), own, everyone)

    def run(self, spans: list[Span]) -> Tensor:
        self._share_step(spans)
        shares, places, wanted = self._deal(spans if self.verifies else split_drafts(spans))
        adapted, captured = any(map(active_adapter, spans)), None
        if self._graphs and all(map(decodes, spans)):
            captured = self._graphs.fit(max(map(_tokens, shares)), True, adapted)
        shape = captured or BatchShape(_tokens(shares[self._rank]), False, adapted)
        layout, forward = self._stage_shares(shares, shape, captured is not None)
        own = self._forward(layout, forward, shape.rows, captured)
        if self.recorder:  # every rank routes everyone's rows
            for share, start in zip(shares, _starts(shares, shape, captured is not None), strict=False):
                self.recorder.record(share, start)
        hidden = own.new_zeros(wanted, self.config.hidden)
        if places:
            hidden.index_copy_(0, upload(np.array(places), self.device), own)
        if wanted:
            distributed.all_reduce(hidden)
        return hidden

    def _deal(self, spans: list[Span]) -> tuple[list[list[Span]], list[int], int]:
        """Each rank's spans, this rank's places among the rows that are wanted, and their number."""
        shares: list[list[Span]] = [[] for _ in range(self._ranks)]
        places: list[int] = []
        wanted = 0
        for span in spans:
            shares[span.dp_rank].append(span)
            if span.dp_rank == self._rank:
                places += range(wanted, wanted + span.wanted)
            wanted += span.wanted
        return [share or [IDLE] for share in shares], places, wanted


def _tokens(spans: list[Span]) -> int:
    return sum(span.length for span in spans)


def _starts(shares: list[list[Span]], shape: BatchShape, captured: bool) -> list[int]:
    """Where each rank's rows begin among everyone's, and then where they all end."""
    return [0, *accumulate(shape.rows if captured else _tokens(share) for share in shares)]
