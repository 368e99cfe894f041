"""Our kernels take over a model's norms, MLPs and RoPE where those are plain. Any other keeps its code, and matches."""

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from loramux.base_model.config import ModelRejected
from tests.support.engine.scored_runs import PROMPT, SCORED, TOLERANCE, error, start
from tests.support.models.causal_types import CAPPED, make_type
from tests.support.models.tiny import load_oracle

ALL = {"norm", "mlp", "rope"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_type(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1)


def fused_parts(model):
    harness = start(model, model_impl="transformers")
    [result], decoder = harness.run([harness.request(PROMPT, **SCORED)]), harness.engine.runner.decoder
    assert error(result, load_oracle(model)) < TOLERANCE
    layer = decoder.model.model.layers[0]
    found = {"norm": "forward" in vars(layer.input_layernorm), "mlp": "forward" in vars(layer.mlp)}
    return {name for name, fused in (found | {"rope": decoder.rope_file}).items() if fused}


def test_a_llama_layer_is_four_gemms(model):
    linears = start(model, model_impl="transformers").engine.runner.decoder.linears.values()
    assert [len(each.spec.slices) for each in linears] == [3, 1, 2, 1]
    assert fused_parts(model) == ALL


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("gemma2", CAPPED, ALL),  # its norms' gains are one more than their weights
        ("cohere", {}, {"mlp"}),  # a LayerNorm with no bias, and RoPE on neighbours
        ("diffllama", {}, {"norm", "mlp"}),  # it attends twice with the same rotated heads
        ("llama", {"hidden_act": "gelu"}, {"norm", "rope"}),  # very near the tanh form that our kernel has
    ],
)
def test_by_the_type(tmp_path, model_type, options, expected):
    assert fused_parts(make_type(tmp_path, model_type, num_hidden_layers=1, **options)) == expected


def limits_large_values(own):
    return lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-1000, 1000))


def gives_up_proj_another_input(own):
    return lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x.flip(-1)))


def doubles_epsilon(own):
    return lambda self, x: torch.rms_norm(x, x.shape[-1:], self.weight, 2 * self.variance_epsilon)


def rotates_backwards(own):
    return lambda q, k, cos, sin: own(q, k, cos, -sin)


def has_two_angles_for_a_pair(own):
    return lambda self, x, position_ids: tuple(y.roll(1, 2).cumsum(2) / 8 for y in own(self, x, position_ids))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("owner", "name", "trait", "kept"),
    [
        (llama.LlamaMLP, "forward", limits_large_values, "mlp"),
        (llama.LlamaMLP, "forward", gives_up_proj_another_input, "mlp"),
        (llama.LlamaRMSNorm, "forward", doubles_epsilon, "norm"),
        (llama, "apply_rotary_pos_emb", rotates_backwards, "rope"),
        (llama.LlamaRotaryEmbedding, "forward", has_two_angles_for_a_pair, "rope"),
    ],
)
def test_a_module_that_only_looks_plain_keeps_its_code(model, monkeypatch, owner, name, trait, kept):
    monkeypatch.setattr(owner, name, trait(getattr(owner, name)))
    assert fused_parts(model) == ALL - {kept}


@pytest.mark.soak
def test_an_input_that_changes_between_merged_layers_is_refused(model, monkeypatch):
    monkeypatch.setattr(
        llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x.neg_()))
    )
    with pytest.raises(ModelRejected, match=r"changes the input of .*up_proj in place"):
        start(model, model_impl="transformers")
