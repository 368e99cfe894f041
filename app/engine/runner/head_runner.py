"""Runs a draft head after each step is sampled. Nothing here waits for the device."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import MTP, EngineSettings
from loramux.app.engine.runner.cuda_graphs import BatchShape, CudaGraphs
from loramux.app.engine.runner.head_chain import HeadChain
from loramux.app.engine.runner.inputs import InputLayout
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.spec_decode.guesser import Given
from loramux.app.engine.support.gpu import check_shapes
from loramux.app.engine.transfer import upload
from loramux.base_model.decoder import Decoder
from loramux.base_model.draft_heads.eagle3 import Eagle3Head
from loramux.base_model.draft_heads.head import DraftHead
from loramux.base_model.draft_heads.mtp import MtpHead
from loramux.base_model.layers.base import Attend, Step
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.kernels.gemm.dense import DenseGemm


def load_draft_head(settings: EngineSettings, decoder: Decoder, lm_head: DenseGemm) -> DraftHead:
    """From now on the decoder also declares its KV, and keeps the hidden states that it reads. It is never split."""
    assert settings.draft
    fp8_cache = settings.kv_dtype == "fp8"
    head: DraftHead
    if settings.draft == MTP:
        head = MtpHead(Checkpoint(Path(settings.model_folder), settings.quantize), decoder, lm_head, fp8_cache)
    else:
        head = Eagle3Head(Path(settings.draft), decoder, fp8_cache)
    if settings.device == "cuda":
        check_shapes(settings, head.config)
    decoder.draft_layers, decoder.taps = head.layers, head.taps
    return head


class _Ran(NamedTuple):
    layout: InputLayout
    shape: BatchShape


class HeadRunner:
    """Its first pass takes all the rows of the decoder's step, with that step's positions, slots and attention plan.

    So the head's KV for a position is in the page that has the base's, and is cached, copied and freed with it. The
    row of a sequence's last right token then gives one guess, and the `HeadChain` goes on from there.
    """

    def __init__(self, head: DraftHead, step: Step, chain: HeadChain) -> None:
        """`step` has the decoder's whole buffers."""
        self._head, self._step, self._chain = head, step, chain
        self._following, self._features = torch.zeros_like(step.batch.ids), torch.zeros_like(step.batch.hidden)
        self._graphs: CudaGraphs | None = None
        self._ran: _Ran | None = None
        self._sampled_rows = self._following.new_zeros(2)  # of the last step, among the decoder's rows

    def capture(self, new_graphs: Callable[[], CudaGraphs], stage: Callable[[BatchShape], object]) -> None:
        """`stage` puts a step of the decoder on the device. Steps with prompts run without a graph."""

        def staged(shape: BatchShape) -> Callable[[Attend], None]:
            stage(shape)
            return partial(self.forward, shape.rows)

        self._graphs = graphs = new_graphs()
        for shape in graphs.shapes(adapted=False):
            if shape.full:
                graphs.capture(shape, partial(staged, shape), self._step.attend)
        self._chain.capture(new_graphs())

    def forward(self, rows: int, attend: Attend) -> None:
        batch, head = self._step.batch.first(rows), self._head
        step = Step(batch, self._step.ops, attend)
        self._features[:rows] = head.forward(self._following[:rows], head.features(batch), step)

    def expect(self, layout: InputLayout, shape: BatchShape) -> None:
        """The decoder has run this step."""
        self._ran = _Ran(layout, shape._replace(adapted=False))

    def follow(self, output: SchedulerOutput, drawn: Tensor | None) -> None:
        """The first pass. drawn [sample rows] is what the sampler drew, if the step has such rows."""
        assert self._ran
        (layout, shape), device = self._ran, self._following.device
        if not output.only_decodes:
            self._following[: shape.rows] = upload(_prompt_tokens(layout, output.following, shape.rows), device)
        if drawn is not None:
            self._sampled_rows = layout.wanted.index_select(0, upload(np.array(output.sample_rows), device)).long()
            self._following.index_copy_(0, self._sampled_rows, drawn)
        if self._graphs and shape.full:
            self._graphs.replay(shape, self._step.attend)
        else:
            self.forward(shape.rows, self._step.attend)

    def guess(self, output: SchedulerOutput, last: Tensor, gained: Tensor, depth: int) -> Given:
        """For each sequence, `last` is the sample row of its last token, and `gained` counts its right draft tokens."""
        rows = self._sampled_rows.index_select(0, last)
        features, positions = self._features.index_select(0, rows), self._step.batch.positions.index_select(0, rows)
        given = Given(rows.new_full((len(rows), depth), -1), features.new_zeros(len(rows), depth, dtype=torch.float32))
        given.tokens[:, 0], given.odds[:, 0] = self._head.guess(features)
        self._chain.extend(output, given, features, positions, gained)
        return given


def _prompt_tokens(layout: InputLayout, following: Mapping[int, int], rows: int) -> NDArray[np.int64]:
    """The token after each row of a prompt's chunk."""
    tokens = np.zeros(rows, np.int64)
    for span, end in zip(layout.spans, layout.ends, strict=True):
        if span.tokens is not None:
            tokens[end - span.length : end - 1] = span.tokens[1:]
            tokens[end - 1] = following.get(span.request_slot, 0)
    return tokens
