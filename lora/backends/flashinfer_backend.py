"""The FlashInfer backend: shrink and expand as two segmented GEMMs, with one problem for each segment and slice.

Those overwrite their output unscaled, so a third pass scales and adds it. Gains, biases and norms are the torch
backend's.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.lora import table
from loramux.kernels.lora.segment_gemm import SegmentGemm, Segments
from loramux.lora.backends.backend import Segment
from loramux.lora.backends.torch_backend import TorchLoraOps

ITEM_BYTES = 2
Ints = NDArray[np.int64]


class _Planned(NamedTuple):
    """The segments of every linear layer, one linear layer after another."""

    starts: list[int]
    segments: Segments

    def at(self, spec: LinearSpec) -> Segments | None:
        start, end = self.starts[spec.index : spec.index + 2]
        sizes, pointers, strides = self.segments
        return Segments(sizes[start:end], pointers[:, start:end], strides[:, start:end]) if end > start else None


def _to_device(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).pin_memory().to(device, non_blocking=True)


def _plan(present: NDArray[np.bool_], fields: list[Ints | int], device: torch.device) -> _Planned:
    """`present` is [linears, …], and the nine fields of Segments broadcast to it."""
    columns = np.stack([np.broadcast_to(field, present.shape)[present] for field in fields])
    starts = [0, *present.reshape(len(present), -1).sum(1).cumsum().tolist()]
    return _Planned(
        starts, Segments(_to_device(columns[:3].T.astype(np.int32), device), *_to_device(columns[3:], device).split(3))
    )


class FlashInferLoraOps(TorchLoraOps):
    """The torch backend's operations, with a segmented GEMM for each shrink and each expand."""

    def __init__(self, decoder: Decoder, segments: list[Segment], arena: Tensor, gemm: SegmentGemm) -> None:
        super().__init__(decoder.ops.kernels, segments)
        specs, like = decoder.linear_specs, decoder.embedding
        self._gemm = gemm
        adapted = [(start, end - start, resident) for start, end, resident in segments if resident]
        tokens, width = segments[-1].end, max(max(resident.layout.width for *_, resident in adapted), table.RANK_STEP)
        self._x = like.new_empty(tokens * max(spec.inputs for spec in specs))
        self._low = like.new_empty(tokens, width)
        self._delta = like.new_empty(tokens * max(spec.outputs for spec in specs))

        # Every array is [linears, segments, slices], or broadcasts to that.
        tables = np.stack([resident.layout.table for *_, resident in adapted], axis=1)
        slices = tables[..., table.SLICES :].reshape(*tables.shape[:2], table.MAX_SLICES, table.SLICE_FIELDS)
        b, rank, first = (slices[..., field].astype(np.int64) for field in (table.B, table.RANK, table.FIRST))
        start, rows, base = np.array([(s, n, arena.data_ptr() + r.offset) for s, n, r in adapted]).T[:, None, :, None]
        inputs, outputs = np.array([(spec.inputs, spec.outputs) for spec in specs]).T[:, :, None, None]
        widths = np.array([(*spec.widths, 0, 0, 0)[: table.MAX_SLICES] for spec in specs])[:, None]
        stacked = rank.sum(2, keepdims=True)
        x = self._x.data_ptr() + start * inputs * ITEM_BYTES
        a = base + tables[..., table.A, None].astype(np.int64) * table.UNIT
        low = self._low.data_ptr() + start * width * ITEM_BYTES
        delta = self._delta.data_ptr() + (start * outputs + widths.cumsum(2) - widths) * ITEM_BYTES
        device = arena.device
        self._shrinks = _plan(stacked > 0, [rows, stacked, inputs, x, a, low, inputs, inputs, width], device)
        pointers = [low + first * ITEM_BYTES, base + b * table.UNIT, delta]
        self._expands = _plan(rank > 0, [rows, widths, rank, *pointers, width, widths, outputs], device)

        scales = np.zeros((len(specs), len(segments), table.MAX_SLICES), np.float32)
        scales[:, [each.resident is not None for each in segments]] = slices.view(np.float32)[..., table.SCALE]
        segment_of_row = np.repeat(np.arange(len(segments)), [each.end - each.start for each in segments])
        self._scales = _to_device(scales, device).index_select(1, _to_device(segment_of_row, device))

    def shrink(self, spec: LinearSpec, x: Tensor) -> None:
        if segments := self._shrinks.at(spec):
            self._x[: x.numel()].view_as(x).copy_(x)  # the pointers were fixed before x existed
            self._gemm(segments, self._low, transposed=True)

    def expand(self, spec: LinearSpec, y: Tensor) -> None:
        if segments := self._expands.at(spec):
            delta = self._delta[: y.numel()].view_as(y).zero_()
            self._gemm(segments, delta, transposed=False)
            parts = zip(y.split_with_sizes(spec.widths, 1), delta.split_with_sizes(spec.widths, 1), strict=True)
            for n, (part, change) in enumerate(parts):
                part.addcmul_(change, self._scales[spec.index, :, n, None])


class FlashInferBackend:
    """`--lora-backend flashinfer`."""

    capturable = False

    def __init__(self, decoder: Decoder, arena: Tensor) -> None:
        self._decoder = decoder
        self._arena = arena
        self._gemm = SegmentGemm(decoder.embedding.dtype, arena.device)

    def prepare(self, segments: list[Segment], tokens: int) -> FlashInferLoraOps:
        return FlashInferLoraOps(self._decoder, segments, self._arena, self._gemm)
