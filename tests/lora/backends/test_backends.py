"""The FlashInfer backend against the torch one. The Triton backend is among the doctor's checks."""

from types import SimpleNamespace

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.lora import MIXES, check_backend, specs_of
from loramux.app.doctor.checks.numerics import ON_GPU, normal
from loramux.base_model.ops import LayerOps
from loramux.kernels.ops import Kernels


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("mix", MIXES)
def test_flashinfer(mix, general):
    from loramux.lora.backends.flashinfer_backend import FlashInferBackend

    decoder = SimpleNamespace(ops=LayerOps(Kernels()), embedding=normal(1), linear_specs=specs_of(False))
    check_backend(lambda arena, *step: FlashInferBackend(decoder, arena).prepare(*step), mix, general, fp8=False)
