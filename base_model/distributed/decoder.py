"""One rank's part of the decoder, with the all-reduces that add up the ranks' results."""

from functools import partial
from typing import NamedTuple

import torch
from torch import distributed

from loramux.base_model.decoder import Decoder
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.layers.base import Attend, ForwardBatch, LayerOutput, Step
from loramux.base_model.linear import Linear
from loramux.base_model.loader.norms import load_output_norm
from loramux.base_model.ops import LayerOps


class AllRows(NamedTuple):
    """The rows of all ranks together, for data-parallel attention."""

    ops: LayerOps  # planned for all of them
    total: int
    own: slice


class TensorParallelDecoder(Decoder):
    """One rank's decoder. A layer that is divided ends in an all-reduce, with or without adapters.

    gain·(y + scale·B·A·x) is linear in the inputs, so each rank finishes its own part before the sum.
    """

    last_mixer = None  # `forward_wanted` has no all-reduces

    def __init__(
        self, checkpoint: ShardedCheckpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool
    ) -> None:
        self._tails = {
            index: Linear(spec, lambda x: x.values, output_norm=load_output_norm(checkpoint, spec, dtype, device))
            for index, spec in checkpoint.shard.tails.items()
        }
        super().__init__(checkpoint, dtype, device, fp8_cache)
        self._divided = checkpoint.shard.divided

    def forward(self, batch: ForwardBatch, ops: LayerOps, attend: Attend) -> None:
        step, hidden, last = Step(batch, ops, attend), batch.hidden.zero_(), LayerOutput(None, batch.embedded)
        all_reduce = partial(self._all_reduce, ops)
        for number, (layer, divided) in enumerate(zip(self.layers, self._divided, strict=True)):
            last = layer.forward_part(last, step, all_reduce) if divided else layer.forward(last, step)
            if number in self.taps:
                batch.tapped(number).copy_(hidden)
        hidden.add_(ops.finish(*last))

    def forward_data_parallel(self, batch: ForwardBatch, ops: LayerOps, everyone: AllRows, attend: Attend) -> None:
        """Run whole layers, as attention is, on this rank's own rows, and its part of the others on everyone's.

        Ranks have different numbers of rows, so gathering is a sum too, to which each gives zeros for the others' rows.
        """
        step, hidden, last = Step(batch, ops, attend), batch.hidden.zero_(), LayerOutput(None, batch.embedded)
        for layer, divided in zip(self.layers, self._divided, strict=True):
            if not divided:
                last = layer.forward(last, step)
                continue
            gathered = hidden.new_zeros(everyone.total, hidden.shape[1])
            gathered[everyone.own] = hidden.add_(ops.finish(*last))
            distributed.all_reduce(gathered)
            together = Step(batch._replace(hidden=torch.zeros_like(gathered)), everyone.ops, attend)
            summed = layer.forward_part(LayerOutput(None, gathered), together, partial(self._all_reduce, everyone.ops))
            last = LayerOutput(None, everyone.ops.finish(*summed)[everyone.own])
        hidden.add_(ops.finish(*last))

    def _all_reduce(self, ops: LayerOps, part: LayerOutput) -> LayerOutput:
        """A norm that follows the sum is a linear layer of its own, so that an adapter can replace it."""
        y = ops.finish(*part)
        distributed.all_reduce(y)
        tail = self._tails.get(part.prev.spec.index) if part.prev else None
        return LayerOutput(tail, tail.matmul(ops.input_for(y, tail))) if tail else LayerOutput(None, y)
