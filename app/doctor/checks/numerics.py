"""Where the checks run, and how near a result must be. Without a GPU that is Triton's interpreter, in float16."""

from collections.abc import Callable

import torch
from torch import Tensor

from loramux.kernels.operands import FP8_MAX, Input
from loramux.kernels.platform import Platform

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
PLATFORM = Platform.of(DEVICE)
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
FP8 = torch.float8_e4m3fn
ROUNDING = 8e-3 if ON_GPU else 1e-3
FP8_ROUNDING = 0.045 if ON_GPU else 0.2  # the interpreter misrounds casts to FP8

Checks = dict[str, Callable[[], None]]  # each raises if its kernel is wrong


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def expect(holds: object, otherwise: str) -> None:
    """As `assert`, which `python -O` would leave out."""
    if not holds:
        raise AssertionError(otherwise)


def dequantize(x: Input) -> Tensor:
    return x.values.float() if x.scales is None else x.values.float() * x.scales[:, None]


def assert_near(found: Tensor | Input, expected: Tensor | Input, roundings: float = 1) -> None:
    """Row by row, so that one wrong row cannot hide among the others."""
    ours, theirs = (x if isinstance(x, Input) else Input(x.flatten(1)) for x in (found, expected))
    if ours.scales is not None and theirs.scales is None:
        return _assert_rounded(ours, ours.scales, theirs.values.float(), roundings)
    expect(ours.values.dtype == theirs.values.dtype, f"The result is {ours.values.dtype}, not {theirs.values.dtype}.")
    if theirs.scales is not None:
        torch.testing.assert_close(ours.scales, theirs.scales, rtol=4 * ROUNDING, atol=0)
    bound = roundings * ROUNDING if theirs.scales is None else FP8_ROUNDING
    _assert_within(dequantize(ours) - dequantize(theirs), dequantize(theirs), bound)


def _assert_rounded(found: Input, scales: Tensor, expected: Tensor, roundings: float) -> None:
    """FP8 against values that were not rounded to it: beyond half a step, the error is that of 16 bits.

    Two roundings of nearly the same value can lie a whole step apart, so comparing those would show less.
    """
    torch.testing.assert_close(scales, expected.abs().amax(1) / FP8_MAX, rtol=4 * ROUNDING, atol=0)
    exponents = (expected / scales[:, None]).abs().log2().floor().clamp(min=-6)
    beyond = ((dequantize(found) - expected).abs() - (exponents - 4).exp2() * scales[:, None]).clamp(min=0)
    _assert_within(beyond, expected, roundings * ROUNDING if expected.is_cuda else FP8_ROUNDING)


def _assert_within(errors: Tensor, expected: Tensor, bound: float) -> None:
    error, size = errors.norm(dim=1), expected.norm(dim=1)
    if wrong := (~(error <= bound * size)).nonzero().flatten().tolist():  # NaN is wrong too
        raise AssertionError(
            f"{len(wrong)} of {len(error)} rows differ from the reference. Row {wrong[0]} is off by "
            f"{error[wrong[0]] / size[wrong[0]]:.3g} of its size, and {bound:.3g} is allowed."
        )
