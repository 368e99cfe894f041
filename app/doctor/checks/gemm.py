"""The GEMMs of each form of weight. On a GPU, the numbers of tokens are such that each rule's tiles run."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, FP8, ON_GPU, PLATFORM, Checks, assert_near, expect, normal
from loramux.app.doctor.checks.random_weights import random_blocks, random_weight
from loramux.kernels.elementwise.reference import quantize, scaled
from loramux.kernels.gemm import batch_invariant, reference, weight_only
from loramux.kernels.gemm.block_fp8 import block_fp8_gemm
from loramux.kernels.gemm.fp8_decode import fp8_decode_gemm
from loramux.kernels.gemm.int8 import int8_gemm
from loramux.kernels.gemm.packing import Code
from loramux.kernels.gemm.rescale import rescale
from loramux.kernels.gemm.split_k import new_semaphores
from loramux.kernels.ops import select_gemms
from loramux.kernels.tuning.fp8_gemm import Fp8Launch

Gemm = Callable[..., Tensor]
GROUPS: dict[Code, int] = {"int4": 128, "int8": 128, "fp8": 128, "fp4": 16, "mxfp4": 32, "nf4": 64, "bnb_fp4": 64}
SHAPE, COUNTS = ((4096, 4096), (1, 30, 60, 200, 600)) if ON_GPU else ((80, 128), (1, 513))
INVARIANT_COUNTS = (1, 100, 600) if ON_GPU else (19,)
INVARIANT_FORMS = ["16 bits", "head", "int8", "int4", *["fp8"] * PLATFORM.has_fp8]
INT8_SIZES = [(2, 80, 1072), (70, 144, 176), *[(tokens, 6144, 4096) for tokens in (1, 30, 200, 700) if ON_GPU]]
BLOCK_SIZES = [(2, 128, 2176), (70, 256, 256), (2, weight_only.WIDE, 128)]
if ON_GPU:  # on a Hopper, the last is not for cuBLAS
    BLOCK_SIZES += [*((tokens, 6144, 4096) for tokens in (1, 30, 100, 201, 2048)), (201, 256, 640)]


def assert_product(found: Tensor, x: Tensor, values: Tensor, bias: Tensor | None = None) -> None:
    assert_near(found, (x.float() @ values.T + (0 if bias is None else bias)).to(x.dtype))


def assert_cleared(semaphores: Tensor) -> None:
    expect(not semaphores.any(), "Split-K did not leave its counters zero.")


def check_weight_only(code: Code, shape: tuple[int, int], counts: Sequence[int], dtype: torch.dtype = DTYPE) -> None:
    (weight, values), semaphores = random_weight(code, GROUPS[code], *shape), new_semaphores(DEVICE)
    for tokens in counts:
        x = normal(tokens, shape[1]).to(dtype)
        assert_product(weight_only.packed_gemm(x, weight, None, semaphores), x, values)
    assert_cleared(semaphores)


def check_int8(tokens: int, outputs: int, inputs: int) -> None:
    torch.manual_seed(tokens)
    x, (weight, scales) = normal(tokens, inputs), reference.quantize_int8(normal(outputs, inputs))
    bias, semaphores = normal(outputs) * inputs**0.5, new_semaphores(DEVICE)
    x[0] = 0
    assert_near(int8_gemm(x, weight, scales, bias, semaphores), reference.int8_gemm(x, weight, scales, bias), 0.5)
    assert_cleared(semaphores)


def check_block_fp8(tokens: int, outputs: int, inputs: int) -> None:
    """Each block of x has one size of its own, and values that FP8 holds, so that no tie can round two ways."""
    torch.manual_seed(tokens)
    runs = (normal(tokens * inputs // 128, 128) * 60).to(FP8).to(DTYPE)
    runs[:, 0] = 448
    x = (runs * 2.0 ** torch.randint(-9, -3, (len(runs), 1), device=DEVICE)).to(DTYPE).view(tokens, inputs)
    x[0, :128] = 0
    (weight, scales), bias, semaphores = random_blocks(outputs, inputs), normal(outputs), new_semaphores(DEVICE)
    values = weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_product(block_fp8_gemm(x, weight, scales, bias, semaphores), x, values, bias)
    assert_product(reference.block_fp8_gemm(x, weight, scales, bias), x, values, bias)
    if ON_GPU:
        assert_product(block_fp8_gemm(x.half(), weight, scales, None, semaphores), x.half(), values)
    assert_cleared(semaphores)


def check_fp8(tokens: int, outputs: int, inputs: int, multiply: Gemm | None = None) -> None:
    """By default, the GEMM that a server would choose."""
    torch.manual_seed(tokens)
    x, (weight, scales) = quantize(normal(tokens, inputs)), quantize(normal(outputs, inputs))
    assert scales is not None
    for bias in (None, normal(outputs) * inputs**0.5):
        found = (multiply or select_gemms(DEVICE).fp8)(x, weight, scales, bias, DTYPE)
        assert_near(scaled(found), reference.fp8_gemm(x, weight, scales, bias, DTYPE))


def check_fp8_decode(tokens: int, splits: int) -> None:
    launch = Fp8Launch(block_outputs=64, block_inputs=64, splits=splits, ahead=64, warps=4, stages=3)
    semaphores = new_semaphores(DEVICE)
    check_fp8(tokens, 128, 512, partial(fp8_decode_gemm, semaphores=semaphores, launch=launch))
    assert_cleared(semaphores)


def check_rescale() -> None:
    for bias in None, normal(2100):
        y, token_scales, output_scales = normal(3, 2100), normal(3).float(), normal(2100).float()
        expected = y * token_scales[:, None] * output_scales + (0 if bias is None else bias)
        rescale(y, token_scales, output_scales, bias)
        assert_near(y, expected.to(DTYPE))


def invariant_gemm(form: str, outputs: int, inputs: int) -> tuple[Gemm, Gemm]:
    """The GEMM of `--deterministic` with a random weight, and its reference."""
    weight, bias = normal(outputs, inputs) * inputs**-0.5, normal(outputs)
    if form == "16 bits":
        return batch_invariant.dense(weight, bias), lambda x: functional.linear(x, weight, bias)
    if form == "head":
        return lambda x: batch_invariant.head(x, weight[3:], torch.float32), lambda x: x.float() @ weight[3:].float().T
    if form == "fp8":
        rounded, scales = quantize(weight)
        assert scales is not None
        return (
            lambda x, tiles=None: batch_invariant.gemm(quantize(x), rounded, scales, bias, DTYPE, tiles),
            lambda x: reference.fp8_gemm(quantize(x), rounded, scales, bias, DTYPE),
        )
    if form == "block fp8":
        rest = *random_blocks(outputs, inputs), bias
        return lambda x: batch_invariant.block_fp8(x, *rest), lambda x: reference.block_fp8_gemm(x, *rest)
    if form == "int8":
        rest = *reference.quantize_int8(weight), bias
        return lambda x: batch_invariant.int8(x, *rest), lambda x: reference.int8_gemm(x, *rest)
    packed, values = random_weight("int4", 128, outputs, inputs)
    return partial(batch_invariant.packed, weight=packed, bias=None), lambda x: (x.float() @ values.T).to(DTYPE)


def check_invariant(form: str, outputs: int, inputs: int, counts: Sequence[int] = INVARIANT_COUNTS) -> None:
    ours, expected = invariant_gemm(form, outputs, inputs)
    for x in (normal(tokens, inputs) for tokens in counts):
        assert_near(ours(x), expected(x), roundings=5 if "fp8" in form else 1)  # a Hopper sums FP8 in 14 bits


CHECKS: Checks = {
    **{f"GEMM: weight-only {code}": partial(check_weight_only, code, SHAPE, COUNTS) for code in GROUPS},
    "GEMM: weight-only int4, wide": partial(check_weight_only, "int4", (weight_only.WIDE, 128), [40]),
    **{"GEMM: INT8, {} x {} x {}".format(*sizes): partial(check_int8, *sizes) for sizes in INT8_SIZES},
    **{
        f"GEMM: deterministic, {form}": partial(check_invariant, form, *(SHAPE if ON_GPU else (80, 272)))
        for form in INVARIANT_FORMS
    },
}
if ON_GPU:
    CHECKS["GEMM: weight-only int4, in float16"] = partial(check_weight_only, "int4", SHAPE, [1, 200], torch.float16)
if PLATFORM.has_fp8:
    CHECKS |= {"GEMM: block FP8, {} x {} x {}".format(*each): partial(check_block_fp8, *each) for each in BLOCK_SIZES}
    CHECKS["GEMM: FP8's scales"] = check_rescale
if PLATFORM.has_fp8 and ON_GPU:
    CHECKS |= {f"GEMM: FP8, {tokens} tokens": partial(check_fp8, tokens, *SHAPE) for tokens in (13, 61, 125, 573)}
    CHECKS["GEMM: deterministic, block fp8"] = partial(check_invariant, "block fp8", *SHAPE)
if PLATFORM.is_hopper or not ON_GPU:
    for tokens, splits in (1, 4), (19, 1), (33, 2):
        CHECKS[f"GEMM: FP8 for decoding, in {splits} splits"] = partial(check_fp8_decode, tokens, splits)
