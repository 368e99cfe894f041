"""The Triton backend against the torch one, through whole layers of the families that differ from Llama."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, assert_near
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.select import select_backend
from tests.support.adapters.reading import read_adapter
from tests.support.kernels.lora_layers import TOKENS, few_thread_blocks, forward  # noqa: F401
from tests.support.models import gemma, hybrids
from tests.support.models.families import KINDS, make_family

MIX = [(1, "dora"), (1, None), (2, "norms"), (1, "some norms")]


@pytest.mark.usefixtures("few_thread_blocks")
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_text", "qwen3_5_moe"])
def test_a_layer(tmp_path, family):
    if family == "gemma4_text":
        layer = {"num_hidden_layers": 1, "layer_types": [gemma.FULL], "global_head_dim": 64}
        config = gemma.text_config("26B-A4B", **layer, hidden_size_per_layer_input=16)
        model, kinds = gemma.write_gemma(tmp_path / "model", config), gemma.KINDS
    elif family == "qwen3_5_moe":
        layers = {"num_hidden_layers": 2, "layer_types": [hybrids.LINEAR, hybrids.FULL], "num_experts": 2}
        model, kinds = hybrids.make_hybrid(tmp_path / "model", True, **layers), hybrids.KINDS | hybrids.SPARSE_KINDS
    else:
        model = make_family(tmp_path / "model", family, head_dim=48, num_hidden_layers=1, attention_bias=True)
        kinds = KINDS
    checkpoint = Checkpoint(model)
    adapters = {name: read_adapter(kinds[name].write(model, tmp_path / name), checkpoint) for _, name in MIX if name}
    arena, residents = place(adapters, checkpoint.linear_specs, DTYPE, DEVICE)
    decoder, segments = Decoder(checkpoint, DTYPE, DEVICE), segments_of(MIX, residents)
    backends = (select_backend(name, decoder, arena, Capacity(16, 8, 16)) for name in ("triton", "torch"))
    found, expected = (forward(decoder, backend.prepare(segments, TOKENS)) for backend in backends)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=4)
