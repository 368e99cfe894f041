"""Kernel tests run on the GPU if there is one, and else in Triton's interpreter, which has no bfloat16."""

import pytest
import torch

from loramux.kernels.operands import FP8_MAX, Input

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
ROUNDING = 8e-3 if DEVICE.type == "cuda" else 1e-3
FP8_ROUNDING = 0.045 if DEVICE.type == "cuda" else 0.2  # the interpreter misrounds casts to FP8
SOAK_IF_INTERPRETED = [] if DEVICE.type == "cuda" else [pytest.mark.soak]


def normal(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def dequantize(x):
    return x.values.float() if x.scales is None else x.values.float() * x.scales[:, None]


def assert_rounded(found, expected, roundings):
    """FP8 against values that were not rounded to it: beyond half a step, the error is that of 16 bits.

    Two roundings of nearly the same value can lie a whole step apart, so comparing those would show less.
    """
    torch.testing.assert_close(found.scales, expected.abs().amax(1) / FP8_MAX, rtol=4 * ROUNDING, atol=0)
    exponents = (expected / found.scales[:, None]).abs().log2().floor().clamp(min=-6)
    beyond = ((dequantize(found) - expected).abs() - (exponents - 4).exp2() * found.scales[:, None]).clamp(min=0)
    error, bound = beyond.norm(dim=1) / expected.norm(dim=1), roundings * ROUNDING if expected.is_cuda else FP8_ROUNDING
    assert (error <= bound).all(), error.tolist()


def assert_near(found, expected, roundings=1):
    """Row by row, so that one wrong row cannot hide among the others."""
    found, expected = (x if isinstance(x, Input) else Input(x.flatten(1)) for x in (found, expected))
    if found.scales is not None and expected.scales is None:
        return assert_rounded(found, expected.values.float(), roundings)
    assert found.values.dtype == expected.values.dtype
    if expected.scales is not None:
        torch.testing.assert_close(found.scales, expected.scales, rtol=4 * ROUNDING, atol=0)
    error, size = (dequantize(found) - dequantize(expected)).norm(dim=1), dequantize(expected).norm(dim=1)
    bound = roundings * ROUNDING if expected.scales is None else FP8_ROUNDING
    assert (error <= bound * size).all(), (error / size).tolist()
