"""What the kernels' source files define."""

import re

from tests.support.paths import ROOT


def kernel_names():
    """Those of the Triton functions that are launched, and not called by another."""
    sources = (path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source)}
