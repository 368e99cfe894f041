"""Each kernel against its reference, by the checks that `loramux doctor` runs: on the GPU, or in the interpreter."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.catalog import CHECKS, FLASHINFER_CHECKS
from loramux.app.doctor.checks.lora import LONG_CHECKS
from loramux.app.doctor.checks.numerics import ON_GPU
from loramux.app.doctor.worker import run_check
from tests.support.kernels.lora_layers import few_thread_blocks  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("few_thread_blocks"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, about NaN and saturated sigmoids
]
OTHERS = FLASHINFER_CHECKS if ON_GPU else LONG_CHECKS


@pytest.mark.parametrize(
    "name", [*CHECKS, *(pytest.param(name, marks=[] if ON_GPU else pytest.mark.soak) for name in OTHERS)]
)
def test_kernel(name):
    run_check((CHECKS | OTHERS)[name])
