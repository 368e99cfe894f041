"""The GDN kernels against their reference, and that against transformers' token-by-token rule."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_recurrent_gated_delta_rule

from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.reference import TorchGDN
from tests.support.kernels.numerics import DEVICE, assert_near, normal
from tests.support.models.hybrids import gdn_step

SHAPE = GDNShape(16, 32, 128, 128, 4) if DEVICE.type == "cuda" else GDNShape(1, 2, 16, 16, 4)
STEP = [  # new tokens, then the slots to read, write and fork, and the tokens before the fork
    (1, 0, 0, -1, 0),
    (1, -1, 1, -1, 0),
    (1, 2, 3, -1, 0),
    (1, -1, -1, -1, 0),
    (2, 2, 4, -1, 0),
    (131, 5, 5, 6, 128),
    (64, -1, 7, -1, 0),
]


def random_layer(shape, slots, dtype):
    """Heads range from one that forgets nothing to one that keeps a few tokens."""
    decay = torch.stack([-torch.logspace(-4, 0, shape.heads), torch.randn(shape.heads)])
    windows = torch.randn(slots, shape.taps - 1, shape.channels).to(dtype)
    memories = torch.randn(slots, shape.heads, shape.width, shape.key_width) * 0.1
    return GDNTensors(torch.randn(shape.taps, shape.channels) * 0.5, decay, windows, memories)


def run(backend, step, y, layer, shape):
    backend.plan(gdn_step(step, y.device))
    out = y.new_ones(len(y), shape.heads, shape.width)
    backend.run(y, layer, out)
    return out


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
    found = torch.cat([run(backend, [(len(rows), *slots)], rows, layer, shape) for rows, *slots in steps])
    torch.testing.assert_close(found, torch.cat([expected, expected[forked:]]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("repeated", [False, True])
def test_the_kernels(repeated):
    """A repeated token, which nothing decays, makes the worst system to solve."""
    triton_gdn = pytest.importorskip("loramux.kernels.gdn.triton_backend", reason="needs Triton").TritonGDN
    torch.manual_seed(0)
    step = STEP[-2:-1] if repeated else STEP
    y = normal(sum(new for new, *_ in step) + 3, SHAPE.rates_at + 2 * SHAPE.heads)
    if repeated:
        y[:, : 2 * SHAPE.key_heads * SHAPE.width] = y[0, : 2 * SHAPE.key_heads * SHAPE.width].clone()
        y[:, SHAPE.rates_at : -SHAPE.heads] += 4
    before = random_layer(SHAPE, 9, y.dtype)
    ours, theirs = (GDNTensors(*(x.to(device, copy=True) for x in before)) for device in (DEVICE, "cpu"))
    found = run(triton_gdn(SHAPE), step, y, ours, SHAPE).cpu()
    expected = run(TorchGDN(SHAPE), step, y.cpu(), theirs, SHAPE)
    assert found.isfinite().all()
    live = [row for row in range(len(y)) if repeated or row != 3]
    errors = (found[live].float() - expected[live]).norm(dim=2) / expected[live].float().norm(dim=2)
    print(f"relative error of a head's output: mean {errors.mean():.5f}, most {errors.max():.5f}")
    assert_near(found[live], expected[live], roundings=8 if repeated else 3)
    assert_near(ours.memories.cpu(), theirs.memories, roundings=8 if repeated else 3)
    assert ours.windows.cpu().equal(theirs.windows)
    assert ours.memories[[2, 8]].cpu().equal(before.memories[[2, 8]])
