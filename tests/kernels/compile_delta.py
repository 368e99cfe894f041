"""Launches Qwen3.5's own kernels at the 9B model's shape, for `compile_all`."""

import torch

from loramux.kernels.delta.operands import DeltaLayer, DeltaShape
from loramux.kernels.delta.reader import TritonDelta
from loramux.kernels.gates import gate
from tests.hybrids import delta_step


def launch_delta(dtype):
    shape = DeltaShape(16, 32, 128, 128, 4)
    y, out = torch.empty(3, shape.rates_at + 2 * shape.heads, dtype=dtype), torch.empty(3, 32, 128, dtype=dtype)
    reader, weights = TritonDelta(shape), torch.empty(4)
    reader.plan(delta_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], "cpu"))
    reader.run(y, DeltaLayer(weights, weights, y, weights), out)
    gate(out, y[:, shape.channels : shape.rates_at].view_as(out), silu=True)
