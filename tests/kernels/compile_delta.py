"""Launches Qwen3.5's own kernels at the 9B model's shape, for `compile_all`."""

import torch

from loramux.kernels.elementwise.activation import gate
from loramux.kernels.gdn.operands import DeltaLayer, DeltaShape
from loramux.kernels.gdn.triton_backend import TritonDelta
from loramux.kernels.lora import sgmv
from loramux.kernels.tuning.lora import tiling_for
from tests.hybrids import delta_step


def launch_delta(dtype):
    shape = DeltaShape(16, 32, 128, 128, 4)
    y, out = torch.empty(3, shape.rates_at + 2 * shape.heads, dtype=dtype), torch.empty(3, 32, 128, dtype=dtype)
    reader, weights = TritonDelta(shape), torch.empty(4)
    reader.plan(delta_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], "cpu"))
    reader.run(y, DeltaLayer(weights, weights, y, weights), out)
    gate(out, y[:, shape.channels : shape.rates_at].view_as(out), silu=True)
    gate(out[:, :1], y.new_empty(3, 1, 1), silu=False)
    rows = torch.empty(3, dtype=torch.int32)
    plan, tiling = sgmv.Plan(rows, rows, rows.view(torch.uint8), rows.long()), tiling_for(3)
    sgmv.expand(plan, 0, (1,), y.new_empty(3, 1), tiling, tiling.launches["expand_out"])
