"""`loramux verify` on a GPU: the server in bfloat16 there, and the reference on either device."""

import pytest
import torch

from tests.support.adapters.kinds import misscaled
from tests.support.engine.wide_llama import RANKS
from tests.support.models.tiny import make_model
from tests.support.server.serving import serve
from tests.support.server.verifying import verdict_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
SHAPE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.mark.parametrize("quantize", [(), ("--quantize", "fp8")], ids=["bfloat16", "fp8"])
def test_it_passes_and_catches_a_scale_that_is_a_tenth_off(tmp_path, quantize):
    model = make_model(tmp_path / "model", dtype=torch.bfloat16, **SHAPE)
    adapter = RANKS["rank 16"].write(model, tmp_path / "a")
    with serve(model, "--device", DEVICE, "--dtype", "bfloat16", "--adapter", f"a={adapter}", *quantize) as server:
        for device in "cpu", DEVICE:
            assert verdict_of(server, "a", "--device", device, *quantize)["passed"]
        off = misscaled(adapter, tmp_path / "off")
        assert verdict_of(server, "a", "--device", DEVICE, "--adapter", off, *quantize)["causes"]
