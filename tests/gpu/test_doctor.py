"""On a GPU, `loramux doctor` passes, with FlashInfer's kernels too."""

import json
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_every_check_passes_on_this_card():
    command = [sys.executable, "-m", "loramux", "doctor", "--device", "cuda", "--flashinfer", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    checks = json.loads(done.stdout)["checks"]
    assert [each for each in checks if each["status"] in ("failed", "skipped")] == []
    assert done.returncode == 0 and sum(each["section"] == "Kernels" for each in checks) > 80
