"""The GDN kernels' reference against transformers' token-by-token rule."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_recurrent_gated_delta_rule

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.gdn import random_layer
from loramux.app.doctor.checks.recurrent import run_step
from loramux.kernels.gdn.operands import GDNShape
from loramux.kernels.gdn.reference import TorchGDN


@pytest.mark.parametrize("seed", range(3))
def test_the_reference_however_a_sequence_is_cut(seed):
    torch.manual_seed(seed)
    shape, tokens, cuts = GDNShape(2, 6, 8, 12, 2 + seed), 200, np.random.default_rng(seed).integers(2, 30, 2)
    layer, y = random_layer(shape, 3, torch.float32), torch.randn(tokens, shape.rates_at + 2 * shape.heads)
    mixed = causal_conv1d_fn(y[None, :, : shape.channels].mT, layer.filters.T, activation="silu").mT
    q, k, v = mixed.split([16, 16, 72], 2)
    q, k = (x.unflatten(2, (2, 8)).repeat_interleave(3, 2) for x in (q, k))
    b, a = y[None, :, shape.rates_at :].chunk(2, 2)
    log_decay = layer.decay[0] * functional.softplus(a + layer.decay[1])
    [expected], _ = torch_recurrent_gated_delta_rule(
        q, k, v.unflatten(2, (6, 12)), log_decay, b.sigmoid(), use_qk_l2norm_in_kernel=True
    )
    backend, forked = TorchGDN(shape), 1 + cuts[0] + 64
    first, second, third = y.split([1, cuts[0], tokens - 1 - cuts[0]])
    steps = [(first, -1, 0, -1, 0), (second, 0, 1, -1, 0), (third, 1, 1, 2, 64)]
    steps += [(rows, 2, 2, -1, 0) for rows in y[forked:].split([cuts[1], 1, tokens - forked - cuts[1] - 1])]
    found = torch.cat([run_step(backend, [(len(rows), *slots)], rows, layer) for rows, *slots in steps])
    torch.testing.assert_close(found, torch.cat([expected, expected[forked:]]).flatten(1), rtol=1e-4, atol=1e-5)
