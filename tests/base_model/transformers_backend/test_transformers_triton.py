"""The Triton LoRA backend against the torch one, through a model that transformers runs."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, assert_near
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.base_model.implementations import load_transformers_decoder, open_checkpoint
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.select import select_backend
from tests.support.adapters.kinds import Kind
from tests.support.adapters.reading import read_adapter
from tests.support.engine.mixed_parity import ALL_LINEAR
from tests.support.kernels.lora_layers import TOKENS, few_thread_blocks, forward  # noqa: F401
from tests.support.models.causal_types import make_type

KINDS = {"all": ALL_LINEAR, "dora": Kind({"target_modules": ["v_proj", "o_proj"], "use_dora": True})}
MIX = [(2, "all"), (1, None), (2, "dora")]


@pytest.mark.soak
@pytest.mark.usefixtures("few_thread_blocks")
@pytest.mark.parametrize(("model_type", "options"), [("olmoe", {"num_experts": 16}), ("cohere", {})])
def test_linear_layers_with_experts_or_a_fused_mlp(tmp_path, model_type, options):
    """OLMoE leaves its RoPE to our kernel, and Cohere does not."""
    model = make_type(tmp_path / "model", model_type, num_hidden_layers=1, intermediate_size=32, **options)
    checkpoint = open_checkpoint(model)
    adapters = {name: read_adapter(kind.write(model, tmp_path / name), checkpoint) for name, kind in KINDS.items()}
    assert len(adapters["all"].updates) == len(checkpoint.linear_specs)
    arena, residents = place(adapters, checkpoint.linear_specs, DTYPE, DEVICE)
    decoder, segments = load_transformers_decoder(checkpoint, DTYPE, DEVICE, False, 64, 16), segments_of(MIX, residents)
    backends = (select_backend(name, decoder, arena, Capacity(16, 8, 16)) for name in ("triton", "torch"))
    found, expected = (forward(decoder, backend.prepare(segments, TOKENS)) for backend in backends)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=4)
