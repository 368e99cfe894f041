"""The weight-only, INT8 and block FP8 GEMMs, against the matrix that was packed."""

from dataclasses import replace

import pytest
import torch

from loramux.kernels.gemm import packing, reference
from loramux.kernels.operands import Input
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, normal
from tests.support.kernels.random_weights import random_blocks, random_weight

pytest.importorskip("triton", reason="Triton has no build for this platform")
from loramux.kernels.gemm import weight_only
from loramux.kernels.gemm.block_fp8 import block_fp8_gemm
from loramux.kernels.gemm.int8 import int8_gemm
from loramux.kernels.gemm.split_k import GemmTiles, new_semaphores

FORMS = [
    ("int4", 128, 384),
    ("int4", 128, 320),  # a short last group
    ("int4", 32, 256),
    ("int4", 16, 176),  # a short last chunk
    ("int8", 32, 192),
    ("int8", 512, 384),  # one group
    ("fp8", 128, 256),
    ("fp4", 16, 176),
    ("mxfp4", 32, 192),  # half a last chunk
]
ON_GPU = DEVICE.type == "cuda"


def check(found, x, values, bias):
    expected = x.float() @ values.T + (0 if bias is None else bias)
    assert_near(Input(found), Input(expected.to(x.dtype)))


@pytest.mark.parametrize(("code", "group", "inputs"), FORMS)
def test_every_way_to_multiply(code, group, inputs, monkeypatch):
    monkeypatch.setattr(weight_only, "SCRATCH_VALUES", 64 * inputs)
    (weight, values), semaphores = random_weight(code, group, 80, inputs), new_semaphores(DEVICE)
    assert weight.dequantized().equal(values)
    for tokens, splits, bias in [(1, 2, normal(80)), (19, 1, None)]:
        x = normal(tokens, inputs)
        check(
            weight_only.fused_dequantize_gemm(
                x, weight, bias, semaphores, GemmTiles(tokens=16, outputs=64, splits=splits, warps=4, stages=3)
            ),
            x,
            values,
            bias,
        )
        check(weight_only.dequantize_then_gemm(x, weight, bias), x, values, bias)
        check(packing.packed_gemm(x, weight, bias), x, values, bias)
    assert not semaphores.any()


def test_the_larger_tiles_of_a_wide_weight():
    (weight, values), x = random_weight("int4", 128, weight_only.WIDE, 128), normal(40, 128)
    check(weight_only.packed_gemm(x, weight, None, new_semaphores(DEVICE)), x, values, None)


def test_inputs_in_another_order():
    (weight, values), order = random_weight("int4", 32, 16, 128), torch.randperm(128, device=DEVICE)
    weight, values, x = replace(weight, order=order.int()), values[:, order.argsort()], normal(3, 128)
    assert weight.dequantized().equal(values)
    check(weight_only.packed_gemm(x, weight, None, new_semaphores(DEVICE)), x, values, None)
    check(packing.packed_gemm(x, weight, None), x, values, None)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(2, 80, 1072), (70, 144, 176), *[(tokens, 6144, 4096) for tokens in (1, 30, 200, 700) if ON_GPU]],
)
def test_int8_gemm(tokens, outputs, inputs):
    torch.manual_seed(tokens)
    x, (weight, scales) = normal(tokens, inputs), reference.quantize_int8(normal(outputs, inputs))
    bias, semaphores = normal(outputs) * inputs**0.5, new_semaphores(DEVICE)
    x[0] = 0
    expected = reference.int8_gemm(x, weight, scales, bias)
    assert_near(Input(int8_gemm(x, weight, scales, bias, semaphores)), Input(expected), roundings=0.5)
    assert not semaphores.any()


ON_A_CARD = [*((tokens, 6144, 4096) for tokens in (1, 30, 100, 201, 2048)), (201, 256, 640)]  # some are not for cuBLAS


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(2, 128, 2176), (70, 256, 256), (2, weight_only.WIDE, 128), *ON_A_CARD * ON_GPU],
)
def test_block_gemm(tokens, outputs, inputs):
    """Each block of x has one size of its own, and values that FP8 holds, so that no tie can round two ways."""
    torch.manual_seed(tokens)
    runs = (normal(tokens * inputs // 128, 128) * 60).to(torch.float8_e4m3fn).to(DTYPE)
    runs[:, 0] = 448
    x = (runs * 2.0 ** torch.randint(-9, -3, (len(runs), 1), device=DEVICE)).to(DTYPE).view(tokens, inputs)
    x[0, :128] = 0
    (weight, scales), bias, semaphores = random_blocks(outputs, inputs), normal(outputs), new_semaphores(DEVICE)
    values = weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    check(block_fp8_gemm(x, weight, scales, bias, semaphores), x, values, bias)
    check(reference.block_fp8_gemm(x, weight, scales, bias), x, values, bias)
    if ON_GPU:
        check(block_fp8_gemm(x.half(), weight, scales, None, semaphores), x.half(), values, None)
    assert not semaphores.any()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("code", "dtype"), [("int4", DTYPE), ("int4", torch.float16), ("fp8", DTYPE)])
def test_a_real_shape_from_one_token_to_thousands(code, dtype):
    (weight, values), semaphores = random_weight(code, 128, 4096, 14336), new_semaphores(DEVICE)
    for tokens in (1, 30, 60, 200, 2000):
        x = normal(tokens, 14336).to(dtype)
        check(weight_only.packed_gemm(x, weight, None, semaphores), x, values, None)
    assert not semaphores.any()
