"""Gated DeltaNet, which keeps a memory of fixed size for each sequence in place of keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.blocks.block import Block, Loading, Output, Step
from loramux.base_model.families.qwen3_5 import DeltaNet
from loramux.base_model.norms import load_other_norms
from loramux.base_model.state import Reader, Recurrent, Room
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.reference import TorchGDN


class DeltaRule(NamedTuple):
    shape: GDNShape

    def start(self, room: Room) -> Reader:
        if room.pages.is_cpu:
            return TorchGDN(self.shape)
        from loramux.kernels.gdn.triton_backend import TritonGDN  # needs the `cuda` extra

        return TritonGDN(self.shape)


class DeltaNetBlock(Block):
    def __init__(self, part: DeltaNet, loading: Loading) -> None:
        checkpoint, device, at = loading.checkpoint, loading.device, part.at
        self.number, (self.inputs, self.out) = loading.number, loading.projections
        self.shape = shape = GDNShape(part.key_heads, part.heads, part.key_width, part.width, part.taps)
        filters = checkpoint.shaped(f"{at}.conv1d.weight", shape.channels, 1, shape.taps)
        self.filters = filters[:, 0].T.contiguous().to(device)
        decay = -checkpoint.vector(f"{at}.A_log", shape.heads).exp(), checkpoint.vector(f"{at}.dt_bias", shape.heads)
        self.decay = torch.stack(decay).to(device)
        [norm] = load_other_norms(checkpoint, self.inputs.site, loading.dtype, device)
        self.norm = norm._replace(groups=(shape.heads,))
        window, memory = (shape.taps - 1, shape.channels), (shape.heads, shape.width, shape.key_width)
        self.state, self.readings = Recurrent(((window, loading.dtype), (memory, torch.float32))), (DeltaRule(shape),)

    def run(self, last: Output, step: Step) -> Output:
        (batch, ops, read), inputs, shape = step, self.inputs, self.shape
        y = ops.finish(inputs, inputs.matmul(ops.add_norm(*last, batch.hidden, inputs)))
        recalled = batch.buffer("recalled", shape.heads, shape.width)
        layer = GDNTensors(self.filters, self.decay, *batch.recurrent[self.number])
        read(self.readings[0], _borrowed(y), layer, recalled)
        ops.normalize(inputs.site, recalled.flatten(1), self.norm)
        gates = y[:, shape.channels : shape.rates_at].view_as(recalled)
        return step.linear(ops.kernels.gate(recalled, gates, True), self.out)


def _borrowed(y: Tensor) -> Tensor:
    """The same memory, without keeping it. A graph that is cut at a reader holds the reader's arguments for good, and
    the later layers could not reuse a product's place. The caller keeps y until after the read."""
    storage = torch._C._construct_storage_from_data_pointer(y.data_ptr(), y.device, y.nbytes)
    return y.new_empty(0).set_(storage, 0, y.shape, y.stride())
