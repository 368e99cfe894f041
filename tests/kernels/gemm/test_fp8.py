"""On a GPU, the FP8 GEMMs of the whole tuning table."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.gemm import check_fp8
from loramux.app.doctor.checks.numerics import DEVICE, ON_GPU, PLATFORM
from loramux.kernels.tuning.fp8_gemm import fp8_choices

pytestmark = pytest.mark.skipif(not (ON_GPU and PLATFORM.has_fp8), reason="needs a GPU with FP8 units")


def test_every_tuned_gemm():
    for choice in fp8_choices(PLATFORM):
        check_fp8(max(choice.tokens - 3, 1), choice.outputs, choice.inputs)


@pytest.mark.parametrize("library", ["torch", "unscaled", "sgl-kernel"])
def test_every_library_that_a_table_may_name(library):
    from loramux.kernels.gemm.fp8 import Fp8Gemm

    check_fp8(573, 4096, 14336, lambda *operands: Fp8Gemm(DEVICE).run(library, *operands))
