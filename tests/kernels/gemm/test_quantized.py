"""The weight-only GEMMs with odd groups, shapes and orders, against the matrix that was packed."""

from dataclasses import replace

import pytest
import torch

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, normal
from loramux.app.doctor.checks.random_weights import random_weight
from loramux.kernels.gemm import packing

pytest.importorskip("triton", reason="Triton has no build for this platform")
from loramux.app.doctor.checks.gemm import assert_product, check_weight_only
from loramux.kernels.gemm import weight_only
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
    ("nf4", 64, 256),
    ("nf4", 16, 176),  # code 0, which fills the last chunk, is -1
    ("nf4", 256, 512),  # a group of several chunks
    ("bnb_fp4", 64, 192),
]
LOOKED_UP = [(code, dtype) for code in packing.TABLES for dtype in (DTYPE, torch.float16)]


@pytest.mark.parametrize(("code", "group", "inputs"), FORMS)
def test_every_way_to_multiply(code, group, inputs, monkeypatch):
    monkeypatch.setattr(weight_only, "SCRATCH_VALUES", 64 * inputs)
    (weight, values), semaphores = random_weight(code, group, 80, inputs), new_semaphores(DEVICE)
    assert weight.dequantized().equal(values)
    for tokens, splits, bias in [(1, 2, normal(80)), (19, 1, None)]:
        x = normal(tokens, inputs)
        tiles = GemmTiles(tokens=16, outputs=64, splits=splits, warps=4, stages=3)
        assert_product(weight_only.fused_dequantize_gemm(x, weight, bias, semaphores, tiles), x, values, bias)
        if tokens == 1:  # the tile of a few tokens, in which looked-up codes have their sums scaled
            assert_product(weight_only.packed_gemm(x, weight, bias, semaphores), x, values, bias)
        assert_product(weight_only.dequantize_then_gemm(x, weight, bias), x, values, bias)
        assert_product(packing.packed_gemm(x, weight, bias), x, values, bias)
    assert not semaphores.any()


@pytest.mark.parametrize("code", ["int4", *packing.TABLES])
def test_codes_come_back_as_they_were_packed(code):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128) % 16
    assert packing.pack(code, codes, torch.ones(2, 2), 64).codes().equal(codes)


def test_inputs_in_another_order():
    (weight, values), order = random_weight("int4", 32, 16, 128), torch.randperm(128, device=DEVICE)
    weight, values, x = replace(weight, order=order.int()), values[:, order.argsort()], normal(3, 128)
    assert weight.dequantized().equal(values)
    assert_product(weight_only.packed_gemm(x, weight, None, new_semaphores(DEVICE)), x, values, None)
    assert_product(packing.packed_gemm(x, weight, None), x, values, None)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("code", "dtype"), [("int4", DTYPE), ("int4", torch.float16), ("fp8", DTYPE), *LOOKED_UP])
def test_a_real_shape_from_one_token_to_thousands(code, dtype):
    check_weight_only(code, (4096, 14336), (1, 8, 30, 60, 200, 2000), dtype)
