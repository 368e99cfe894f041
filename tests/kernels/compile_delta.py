"""Launches Qwen3.5's own kernels at the 9B model's shape, for `compile_all`."""

import torch

from loramux.kernels import low_rank, variant_rows
from loramux.kernels.delta.operands import DeltaLayer, DeltaShape
from loramux.kernels.delta.reader import TritonDelta
from loramux.kernels.gates import gate
from loramux.kernels.operands import Placement
from loramux.kernels.tuning import tiling_for
from loramux.kernels.variant_reference import Heads, OutputNorm
from tests.hybrids import delta_step


def launch_delta(dtype):
    shape = DeltaShape(16, 32, 128, 128, 4)
    y, out = torch.empty(3, shape.rates_at + 2 * shape.heads, dtype=dtype), torch.empty(3, 32, 128, dtype=dtype)
    reader, weights = TritonDelta(shape), torch.empty(4)
    reader.plan(delta_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], "cpu"))
    reader.run(y, DeltaLayer(weights, weights, y, weights), out)
    gate(out, y[:, shape.channels : shape.rates_at].view_as(out), silu=True)
    gate(out[:, :1], y.new_empty(3, 1, 1), silu=False)
    variant_rows.settle(y, OutputNorm(y.new_empty(2, 256), 1e-6, (32, 4), gated=True))
    rows, queries, cache = torch.empty(3, dtype=torch.int32), out.view(3, 16, 256), y.new_empty(2, 1, 16, 4, 256)
    variant_rows.turn(y, Placement(torch.empty(1, 64), rows, rows, queries, cache), Heads(256, False, gated=True))
    plan, tiling = low_rank.Plan(rows, rows, rows.view(torch.uint8), rows.long()), tiling_for(3)
    low_rank.expand(plan, 0, (1,), y.new_empty(3, 1), tiling, tiling.launches["expand_out"])
