"""MLA's kernels in the interpreter, with the tiles of many rows. A GPU has that among the doctor's checks."""

import math
from dataclasses import replace

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.mla import SMALL, check_mla
from loramux.app.doctor.checks.numerics import ON_GPU
from loramux.kernels.mla import fused
from tests.support.kernels.lora_layers import few_thread_blocks  # noqa: F401


@pytest.mark.skipif(ON_GPU, reason="its tiles are too small for a GPU")
@pytest.mark.usefixtures("few_thread_blocks")
def test_many_rows_and_a_latent_for_the_queries(monkeypatch):
    for name in "ABSORBING", "EMITTING":
        monkeypatch.setattr(fused, name, {math.inf: fused.MANY._replace(outputs=32, step=16)})
    check_mla(replace(SMALL, query_rank=48, interleaved=False), 7)
