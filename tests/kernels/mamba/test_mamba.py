"""The Mamba-2 kernels' reference against transformers' scan."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.mamba import random_mamba
from loramux.app.doctor.checks.recurrent import run_step
from loramux.kernels.mamba.operands import MambaShape
from loramux.kernels.mamba.reference import TorchMamba


@pytest.mark.parametrize("seed", range(3))
def test_the_reference_however_a_sequence_is_cut(seed):
    torch.manual_seed(seed)
    shape, cuts = MambaShape(6, 4, 2, 8, 2 + seed), np.random.default_rng(seed).integers(2, 30, 2)
    layer, y = random_mamba(shape, 3, torch.float32), torch.randn(200, shape.outputs)
    z, inputs, steps = y[None].split([shape.inner, shape.channels, shape.heads], 2)
    padded, weight = functional.pad(inputs.mT, (shape.taps - 1, 0)), layer.filters[:-1].T[:, None]
    mixed = functional.silu(functional.conv1d(padded, weight, layer.filters[-1], groups=shape.channels)).mT
    x, b, c = (part.unflatten(2, (n, -1)) for part, n in zip(mixed.split([24, 16, 16], 2), (6, 2, 2), strict=True))
    rate, bias, skip = layer.dynamics
    scanned = mamba2_chunk_scan(x, steps, rate, b, c, chunk_size=16, D=skip, dt_bias=bias, dt_softplus=True)
    expected, forked = scanned.reshape(200, -1) * functional.silu(z[0]), 1 + cuts[0] + 64
    pieces = zip(y.tensor_split([1, 1 + cuts[0]]), [(-1, 0, -1, 0), (0, 1, -1, 0), (1, 1, 2, 64)], strict=True)
    resumed = [(rows, (2, 2, -1, 0)) for rows in y[forked:].tensor_split([cuts[1], cuts[1] + 1])]
    found = [run_step(TorchMamba(shape), [(len(rows), *slots)], rows, layer) for rows, slots in (*pieces, *resumed)]
    torch.testing.assert_close(torch.cat(found), torch.cat([expected, expected[forked:]]), rtol=1e-4, atol=1e-4)
