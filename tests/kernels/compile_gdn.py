"""Launches Qwen3.5's own kernels at the 9B model's shape, for `compile_all`."""

import torch

from loramux.kernels.elementwise.activation import gate
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.triton_backend import TritonGDN
from loramux.kernels.lora import sgmv
from loramux.kernels.tuning.lora import tiling_for
from tests.support.models.hybrids import gdn_step


def launch_gdn(dtype):
    shape = GDNShape(16, 32, 128, 128, 4)
    y, out = torch.empty(3, shape.rates_at + 2 * shape.heads, dtype=dtype), torch.empty(3, 32, 128, dtype=dtype)
    backend, weights = TritonGDN(shape), torch.empty(4)
    backend.plan(gdn_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], "cpu"))
    backend.run(y, GDNTensors(weights, weights, y, weights), out)
    gate(out, y[:, shape.channels : shape.rates_at].view_as(out), silu=True)
    gate(out[:, :1], y.new_empty(3, 1, 1), silu=False)
    rows = torch.empty(3, dtype=torch.int32)
    plan, tiling = sgmv.SgmvPlan(rows, rows, rows.view(torch.uint8), rows.long()), tiling_for(3)
    sgmv.expand(plan, 0, (1,), y.new_empty(3, 1), tiling, tiling.launches["expand_out"])
