"""One rank's part of the decoder, with the all-reduces that add up the ranks' results."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import distributed

from loramux.base_model.blocks.block import Batch, Output, Read, Step
from loramux.base_model.blocks.mlp import SparseBlock
from loramux.base_model.decoder import Decoder
from loramux.base_model.norms import load_output_norm
from loramux.base_model.ops import LayerOps
from loramux.base_model.projection import Projection
from loramux.base_model.ranks.checkpoint import RankCheckpoint


class AllRows(NamedTuple):
    """The rows of all ranks together, for data-parallel attention."""

    ops: LayerOps  # planned for all of them
    total: int
    own: slice


class RankDecoder(Decoder):
    """Attention and the MLP end in one all-reduce each, with or without adapters.

    gain·(y + scale·B·A·x) is linear in the inputs, so each rank finishes its own part before the sum.
    """

    def __init__(self, checkpoint: RankCheckpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool) -> None:
        self._tails = {
            index: Projection(site, lambda x: x.values, output_norm=load_output_norm(checkpoint, site, dtype, device))
            for index, site in checkpoint.shard.tails.items()
        }
        super().__init__(checkpoint, dtype, device, fp8_cache)
        self.blocks = [replace(each, sharded=True) if isinstance(each, SparseBlock) else each for each in self.blocks]

    def forward(self, batch: Batch, ops: LayerOps, read: Read) -> None:
        step, hidden, last = Step(batch, ops, read), batch.hidden.zero_(), Output(None, batch.embedded)
        for block in self.blocks:
            last = self._all_reduce(block.run(last, step), ops)
        hidden.add_(ops.finish(*last))

    def forward_data_parallel(self, batch: Batch, ops: LayerOps, everyone: AllRows, read: Read) -> None:
        """Attend to this rank's own rows, and run its part of each MLP on everyone's.

        Ranks have different numbers of rows, so gathering is a sum too, to which each gives zeros for the others' rows.
        """
        step, hidden, last = Step(batch, ops, read), batch.hidden.zero_(), Output(None, batch.embedded)
        for block in self.blocks:
            if block.readings:
                last = block.run(last, step)
                continue
            gathered = hidden.new_zeros(everyone.total, hidden.shape[1])
            gathered[everyone.own] = hidden.add_(ops.finish(*last))
            distributed.all_reduce(gathered)
            together = Step(batch._replace(hidden=torch.zeros_like(gathered)), everyone.ops, read)
            summed = self._all_reduce(block.run(Output(None, gathered), together), everyone.ops)
            last = Output(None, everyone.ops.finish(*summed)[everyone.own])
        hidden.add_(ops.finish(*last))

    def _all_reduce(self, part: Output, ops: LayerOps) -> Output:
        """A norm that follows the sum is a linear layer of its own, so that an adapter can replace it."""
        y = ops.finish(*part)
        distributed.all_reduce(y)
        tail = self._tails.get(part.prev.site.index) if part.prev else None
        return Output(tail, tail.matmul(ops.input_for(y, tail))) if tail else Output(None, y)
