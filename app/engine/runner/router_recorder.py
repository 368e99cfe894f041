"""Carries the routers' choices from the device to the host, for --enable-return-routed-experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.app.common.messages import RoutedShape
from loramux.app.engine.runner.segments import row_order
from loramux.app.engine.span import Span
from loramux.app.engine.transfer import download
from loramux.base_model.decoder import Decoder


class RecordedRows(NamedTuple):
    spans: list[Span]  # in the order of the rows
    chosen: Tensor  # [rows, layers, top] on the host, to be read once the step has finished


class RouterRecorder:
    """Owns a fixed buffer that every router writes its choices to, so that CUDA graphs fill it too."""

    def __init__(self, decoder: Decoder, most_rows: int) -> None:
        config, experts = decoder.config, decoder.config.experts
        assert experts
        narrow = experts.number <= 256
        self.shape = RoutedShape(config.layers, experts.top, "uint8" if narrow else "uint16")
        self._dtype = torch.uint8 if narrow else torch.int16
        rows = -(-most_rows // 4) * 4  # Triton specializes on 16-byte alignment
        self._chosen = decoder.embedding.new_zeros((config.layers, rows, experts.top), dtype=torch.int32)
        self._recorded: list[RecordedRows] = []
        decoder.record_routes([self._chosen[layer] for layer in experts.layers])  # a dense layer's stay 0

    def record(self, spans: list[Span], first_row: int = 0) -> None:
        """After a forward pass, and before the next one overwrites the buffer."""
        rows = self._chosen[:, first_row : first_row + sum(span.length for span in spans)]
        chosen = rows.transpose(0, 1).to(self._dtype, memory_format=torch.contiguous_format)
        self._recorded.append(RecordedRows(sorted(spans, key=row_order), download(chosen)))

    def take(self) -> list[RecordedRows]:
        recorded, self._recorded = self._recorded, []
        return recorded
