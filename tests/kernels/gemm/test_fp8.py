import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.kernels.elementwise import reference
from loramux.kernels.gemm.fp8_decode import fp8_decode_gemm
from loramux.kernels.gemm.reference import fp8_gemm
from loramux.kernels.gemm.rescale import rescale
from loramux.kernels.operands import Input
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.fp8_gemm import Fp8Launch, fp8_choices
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, normal


def check_gemm(tokens, outputs, inputs, multiply):
    torch.manual_seed(tokens)
    x, (weight, scales) = reference.quantize(normal(tokens, inputs)), reference.quantize(normal(outputs, inputs))
    for bias in (None, normal(outputs) * inputs**0.5):
        found = multiply(x, weight, scales, bias, DTYPE)
        assert_near(Input(found), Input(fp8_gemm(x, weight, scales, bias, DTYPE)))


@pytest.mark.parametrize(("tokens", "splits"), [(1, 4), (19, 1), (33, 2)])
def test_decode_gemm(tokens, splits):
    semaphores = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    launch = Fp8Launch(block_outputs=64, block_inputs=64, splits=splits, ahead=64, warps=4, stages=3)
    check_gemm(tokens, 128, 512, lambda *operands: fp8_decode_gemm(*operands, semaphores, launch))
    assert not semaphores.any()


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_every_tuned_gemm():
    from loramux.kernels.gemm.fp8 import Fp8Gemm

    gemms = Fp8Gemm(DEVICE)
    for choice in fp8_choices(Platform.of(DEVICE)):
        check_gemm(max(choice.tokens - 3, 1), choice.outputs, choice.inputs, gemms)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("library", ["torch", "unscaled", "sgl-kernel"])
def test_every_library_that_a_table_may_name(library):
    from loramux.kernels.gemm.fp8 import Fp8Gemm

    check_gemm(573, 4096, 14336, lambda *operands: Fp8Gemm(DEVICE).run(library, *operands))


@pytest.mark.parametrize("biased", [False, True])
def test_rescale(biased):
    y, bias = normal(3, 2100), normal(2100) if biased else None
    token_scales, output_scales = normal(3).float(), normal(2100).float()
    expected = y * token_scales[:, None] * output_scales + (bias if biased else 0)
    rescale(y, token_scales, output_scales, bias)
    assert_near(y, expected.to(DTYPE))
