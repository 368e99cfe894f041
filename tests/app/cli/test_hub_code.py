"""No command lets a library run code from the hub."""

import subprocess
import sys

import pytest

AFTER_A_COMMAND = """
import sys
from loramux.app.cli.main import main

model, sys.argv[1:] = sys.argv[1], ["verify", "--help"]
try:
    main()
except SystemExit:
    from transformers import AutoModelForCausalLM

    assert not AutoModelForCausalLM.from_pretrained(model).use_kernels
    import kernels
"""


@pytest.mark.soak
def test_a_model_loads_and_the_kernels_package_does_not(model_folder):
    """With it, `from_pretrained` fetches kernels, and so does the import of bitsandbytes or of some models."""
    ended = subprocess.run([sys.executable, "-c", AFTER_A_COMMAND, model_folder], capture_output=True, text=True)
    assert "import of kernels halted" in ended.stderr.splitlines()[-1], ended.stderr
