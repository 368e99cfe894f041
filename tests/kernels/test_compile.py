import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytest.importorskip("triton", reason="Triton has no build for this platform")


@pytest.mark.soak
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_and_fit(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"route_kernel", "grouped_kernel", "grouped_packed_kernel", "expert_lora_kernel"} <= set(done.stdout.split())
    assert {"shrink_kernel", "expand_kernel", "add_norm_kernel", "rope_kernel"} <= set(done.stdout.split())
