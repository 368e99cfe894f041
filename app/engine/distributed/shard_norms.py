"""DoRA's norms on several ranks. Each measures its part of every row, and squares add up over a row's parts."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, distributed

from loramux.app.engine.distributed.orders import MeasureRows
from loramux.app.engine.distributed.workers import Workers
from loramux.app.engine.runner.row_norms import RowNorms
from loramux.base_model.decoder import Decoder
from loramux.base_model.distributed.shard import Shard
from loramux.lora.adapter import Pair
from loramux.lora.memory.shards import cut_pairs


class ShardRowNorms(RowNorms):
    def __init__(self, decoder: Decoder, host: Tensor, shard: Shard, workers: Workers | None) -> None:
        """Only the driver has `workers`."""
        super().__init__(decoder, host, shard.whole_specs)
        self._shard, self._workers = shard, workers

    def measure(self, offset: int, indices: Sequence[int]) -> Tensor:
        if self._workers:
            self._workers.send(MeasureRows(offset, list(indices)))
        terms = super().measure(offset, indices)
        distributed.all_reduce(terms)
        return terms[:2] / terms[2]

    def _measure(self, index: int, pairs: tuple[Pair | None, ...]) -> Tensor:
        """In their places among the whole layer's rows. A third row counts how many ranks give the same values."""
        spec, cut = self.specs[index], self._shard.cuts[index]
        own = super()._measure(index, cut_pairs(pairs, cut))
        own = torch.cat([own, torch.full_like(own[:1], self._shard.rank == 0 or not cut.summed)])
        whole, done = own.new_zeros(3, spec.outputs), 0
        for start, runs in zip(accumulate(spec.widths, initial=0), cut.rows, strict=False):
            for run in runs:
                whole[:, start:][:, run] = own[:, done : (done := done + run.stop - run.start)]
        return whole
