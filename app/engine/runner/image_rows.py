"""Puts encoded images into a step: their rows of the embedding, and with Qwen their M-RoPE.

Under M-RoPE, an image's tokens turn by three positions: that of its start, and that plus their row and plus their
column. The kernels read one row of a table for each token, so those angles are written to spare rows of it, step by
step. Text after an image goes on from the image's longer side, which is a fixed shift.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from loramux.app.common.messages import PlacedImage
from loramux.app.engine.span import Span
from loramux.app.engine.transfer import upload
from loramux.base_model.layers.base import ForwardBatch
from loramux.base_model.layers.deepstack import deepstack_rows
from loramux.base_model.specs.vision import VisionSpec

Spans = list[tuple[int, Span]]  # those that have images, each with its first row


class ImageRows:
    """Writes the images' part of each step's `ForwardBatch`."""

    def __init__(self, vision: VisionSpec) -> None:
        self._vision = vision
        self._stale: Tensor | None = None  # DeepStack's rows, if the last step wrote any

    def fill(self, spans: Spans, batch: ForwardBatch, encoded: Callable[[Span, PlacedImage], Tensor]) -> None:
        """`encoded` gives an image's `Tower` output, and is asked only for those that the step has tokens of."""
        vision = self._vision
        if self._stale is not None:
            self._stale.zero_()
            self._stale = None
        for first_row, span in spans:
            for image in span.images:
                for position, tokens in image.runs(span.start, span.start + span.length):
                    rows = slice(row := first_row + position - span.start, row + len(tokens))
                    own = encoded(span, image)[tokens.start : tokens.stop]
                    batch.embedded[rows] = own[:, 0]
                    if vision.looked_up is not None:
                        batch.ids[rows] = vision.looked_up
                    if vision.deepstack:
                        self._stale = deepstack_rows(batch, len(vision.deepstack))
                        self._stale[rows] = own[:, 1:]
        if spans and vision.axes:
            self._shift_positions(spans, batch)

    def _shift_positions(self, spans: Spans, batch: ForwardBatch) -> None:
        shifts, spare = np.zeros(len(batch.embedded), np.int32), min(map(len, batch.cos_sin_caches.values()))
        spare -= len(shifts)
        places: list[NDArray[np.int64]] = []
        for first_row, span in spans:
            own, shift = shifts[first_row : first_row + span.length], 0
            for image in span.images:
                for position, tokens in image.runs(span.start, span.start + span.length):
                    down, across = np.divmod(np.array(tokens), image.columns)
                    own[position - span.start :] = spare + sum(map(len, places)) - position
                    places.append(image.start + shift + np.stack([0 * down, down, across], 1))
                shift += max(image.rows, image.columns) - image.tokens
                own[max(image.end - span.start, 0) :] = shift
        batch.positions.add_(upload(shifts, batch.positions.device))
        if places:
            self._write_cos_sin(upload(np.concatenate(places), batch.positions.device), batch, spare)

    def _write_cos_sin(self, places: Tensor, batch: ForwardBatch, spare: int) -> None:
        """places [tokens, 3]."""
        for table in batch.cos_sin_caches.values():
            pairs = table.shape[1] // 2
            axes = np.array([*self._vision.axes, *[0] * pairs][:pairs] * 2)  # cosines, then sines
            table[spare : spare + len(places)] = table.gather(0, places.index_select(1, upload(axes, places.device)))
