"""One rank's part of the decoder, with the all-reduces that add up the ranks' results."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import distributed

from loramux.base_model.decoder import Decoder
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.layers.base import Attend, ForwardBatch, LayerOutput, Step
from loramux.base_model.layers.moe import MoELayer
from loramux.base_model.linear import Linear
from loramux.base_model.loader.norms import load_output_norm
from loramux.base_model.ops import LayerOps


class AllRows(NamedTuple):
    """The rows of all ranks together, for data-parallel attention."""

    ops: LayerOps  # planned for all of them
    total: int
    own: slice


class TensorParallelDecoder(Decoder):
    """One rank's decoder. Attention and the MLP end in one all-reduce each, with or without adapters.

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
        self.layers = [replace(each, sharded=True) if isinstance(each, MoELayer) else each for each in self.layers]

    def forward(self, batch: ForwardBatch, ops: LayerOps, attend: Attend) -> None:
        step, hidden, last = Step(batch, ops, attend), batch.hidden.zero_(), LayerOutput(None, batch.embedded)
        for layer in self.layers:
            last = self._all_reduce(layer.forward(last, step), ops)
        hidden.add_(ops.finish(*last))

    def forward_data_parallel(self, batch: ForwardBatch, ops: LayerOps, everyone: AllRows, attend: Attend) -> None:
        """Attend to this rank's own rows, and run its part of each MLP on everyone's.

        Ranks have different numbers of rows, so gathering is a sum too, to which each gives zeros for the others' rows.
        """
        step, hidden, last = Step(batch, ops, attend), batch.hidden.zero_(), LayerOutput(None, batch.embedded)
        for layer in self.layers:
            if layer.backend_specs:
                last = layer.forward(last, step)
                continue
            gathered = hidden.new_zeros(everyone.total, hidden.shape[1])
            gathered[everyone.own] = hidden.add_(ops.finish(*last))
            distributed.all_reduce(gathered)
            together = Step(batch._replace(hidden=torch.zeros_like(gathered)), everyone.ops, attend)
            summed = self._all_reduce(layer.forward(LayerOutput(None, gathered), together), everyone.ops)
            last = LayerOutput(None, everyone.ops.finish(*summed)[everyone.own])
        hidden.add_(ops.finish(*last))

    def _all_reduce(self, part: LayerOutput, ops: LayerOps) -> LayerOutput:
        """A norm that follows the sum is a linear layer of its own, so that an adapter can replace it."""
        y = ops.finish(*part)
        distributed.all_reduce(y)
        tail = self._tails.get(part.prev.spec.index) if part.prev else None
        return LayerOutput(tail, tail.matmul(ops.input_for(y, tail))) if tail else LayerOutput(None, y)
