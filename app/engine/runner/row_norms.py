"""The norms of the rows of W + s·B·A, which DoRA divides by, from the weights that are on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.base_model.linear import Linear
from loramux.base_model.quantization.weights import Weight
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.operands import FP8_BLOCK
from loramux.lora.adapter import LinearUpdate, Pair
from loramux.lora.memory.packed import read_layout, unpack
from loramux.lora.peft.dora import squared_norms

# These bound the working memory, at about 256 MiB.
WEIGHT_VALUES = 1 << 24  # that are widened at once
B_VALUES = 1 << 22


class RowNorms:
    """Measures the linear layers that have a GEMM of their own, for an adapter in the host arena."""

    def __init__(self, decoder: Decoder, host: Tensor, specs: list[LinearSpec]) -> None:
        """`specs` are those by which the host's adapters are packed."""
        self.host, self.specs = host, specs
        self._linears, self._like = decoder.linears, decoder.embedding
        self._base_norms: dict[int, Tensor] = {}  # of W's own rows, from the first adapter on

    def updates(self, offset: int, indices: Sequence[int]) -> dict[int, LinearUpdate]:
        """Views of what the adapter has for these linear layers."""
        layout = read_layout(self.host[offset:], self.specs)
        table = np.zeros_like(layout.table)
        table[list(indices)] = layout.table[list(indices)]
        return unpack(replace(layout, table=table, extras={}), self.host[offset:], self.specs, self._like.dtype).updates

    def measure(self, offset: int, indices: Sequence[int]) -> Tensor:
        """[2, the layers' outputs] float64: each row's squared norm, and the base's bias. Does not wait for the device.

        The rows of a slice with no pair have a norm of 0.
        """
        return torch.cat([self._measure(index, own.pairs) for index, own in self.updates(offset, indices).items()], 1)

    def _measure(self, index: int, pairs: tuple[Pair | None, ...]) -> Tensor:
        linear, device = self._linears[index], self._like.device
        if index not in self._base_norms:
            blocks = _blocks(linear, range(linear.spec.outputs))
            self._base_norms[index] = torch.cat([block.row_norms() for block in blocks])
        measured, start = torch.zeros(2, linear.spec.outputs, dtype=torch.float64, device=device), 0
        if linear.bias is not None:
            measured[1] = linear.bias
        for pair, width in zip(pairs, linear.spec.widths, strict=True):
            if pair:
                a, b = pair.a.to(device, non_blocking=True), pair.b.to(device, non_blocking=True)
                for rows in _runs(range(start, start + width), B_VALUES // pair.rank):
                    own = Pair(a, b[rows.start - start : rows.stop - start], pair.scale)
                    projected = torch.cat([block.times(a) for block in _blocks(linear, rows)])
                    norms = self._base_norms[index][rows.start : rows.stop]
                    measured[0, rows.start : rows.stop] = squared_norms(own, norms, projected)
            start += width
        return measured


def _blocks(linear: Linear, rows: range) -> Iterator[Weight]:
    start = 0
    for weight in linear.weights:
        own = range(max(rows.start - start, 0), min(rows.stop - start, weight.outputs))
        for run in _runs(own, WEIGHT_VALUES // linear.spec.inputs):
            yield weight.rows(slice(run.start, run.stop))
        start += weight.outputs


def _runs(rows: range, most: int) -> Iterator[range]:
    """Of about so many rows, and never cutting a block of FP8."""
    step = max(most // FP8_BLOCK, 1) * FP8_BLOCK
    return (rows[first : first + step] for first in range(0, len(rows), step))
