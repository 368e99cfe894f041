"""A rehearsal compiles each variant once, and launches nothing. It compiles for a card that need not be here."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytest.importorskip("triton", reason="Triton has no build for this platform")

REHEARSE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from loramux.kernels.compiling.triton_variants import rehearsal
from loramux.kernels.sampling import fused
from tests.kernels.compilation.builds import AbsentCard

class Card(AbsentCard):
    def launcher_cls(self, source, metadata):
        launchers.append(source.name)

launchers, launch = [], triton.JITFunction.run
triton.runtime.driver.set_active(Card(GPUTarget("cuda", 90, 32)))
for _ in range(2):  # the second time, all are compiled already. A launch would fail for want of a driver
    with rehearsal():
        for rows, dtype in (1, torch.float16), (7, torch.float16), (7, torch.float32):
            fused.normalizers(torch.zeros(rows, 16 * rows, dtype=dtype))
    assert launchers == ["normalizers_kernel"] * 2
    assert len(fused.normalizers_kernel.device_caches[90][0]) == 2
    assert triton.JITFunction.run is launch
"""


@pytest.mark.soak
def test_a_rehearsal_compiles_each_variant_once_and_runs_none():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", REHEARSE], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "variants=2" in done.stdout
