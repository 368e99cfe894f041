"""The kernels of a step with no adapters apply the scales that an FP8 GEMM has left to them."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, assert_near, normal
from loramux.kernels.operands import HeadLayout, Norm, OutputNorm, QkvTarget, Unscaled
from loramux.kernels.ops import Kernels, triton_kernels

TOKENS, HEADS, WIDTH = 3, 2, 32
OUTPUTS = (2 * HEADS + 2) * WIDTH


def read_by(kernels, scaled_first):
    torch.manual_seed(0)

    def product():
        y = Unscaled(normal(TOKENS, OUTPUTS) * 64, normal(TOKENS).float() / 8, normal(OUTPUTS).float() / 8)
        return (y.values * y.token_scales[:, None] * y.output_scales).to(DTYPE) if scaled_first else y

    hidden, places, y = normal(TOKENS, OUTPUTS), torch.arange(TOKENS, device=DEVICE).int(), product()
    queries, cache = normal(TOKENS, HEADS, WIDTH), normal(2, 1, 16, 1, WIDTH)
    to = QkvTarget(normal(TOKENS, WIDTH).float(), places, places, queries, cache)
    kernels.rope(y, None, HeadLayout(WIDTH, gated=True), to)
    gates = (y if scaled_first else y.values).view(TOKENS, -1, WIDTH)[:, 1 : 2 * HEADS : 2]
    normed = kernels.add_norm(product(), OutputNorm(normal(1, OUTPUTS), 0.5), hidden, Norm(normal(OUTPUTS), 0.5), False)
    return queries, cache, gates, hidden, normed, kernels.activate(product(), "silu", False), kernels.scaled(product())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about saturated sigmoids
@pytest.mark.parametrize("kernels", [triton_kernels, Kernels])
def test_as_if_the_gemm_had(kernels):
    for found, expected in zip(read_by(kernels(), False), read_by(Kernels(), True), strict=True):
        assert_near(found, expected, roundings=2)
