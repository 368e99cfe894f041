"""What the transformers backend cannot reproduce is refused with its cause: models, flags and adapters."""

import json

import pytest
import torch
from transformers.models.olmo import modeling_olmo as olmo

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.distributed.workers import check_ranks
from loramux.app.engine.support import check_support
from loramux.base_model.config import ModelRejected
from loramux.base_model.implementations import open_checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import Kind, edit_tensors
from tests.support.adapters.reading import read_adapter
from tests.support.engine.scored_runs import TOLERANCE, error, generate, start
from tests.support.models.causal_types import make_type, tiny_config
from tests.support.models.families import longrope
from tests.support.models.tiny import load_oracle


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_type(tmp_path_factory.mktemp("olmo"), "olmo", num_hidden_layers=1, max_position_embeddings=8192)


@pytest.mark.parametrize(
    ("stored", "impl", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "auto", "remote code .* never run"),
        ({"model_type": "t5"}, "auto", "neither a native family nor a causal language model"),
        ({"model_type": "gemma2"}, "native", "has no native family.* --model-impl auto"),
        ({"model_type": "jamba"}, "auto", "recurrent state"),
        ({"model_type": "bart"}, "auto", "cross attention"),
        ({"model_type": "gemma3"}, "transformers", "vision tower"),
        ({"model_type": "deepseek_v32"}, "auto", "'indexed_attention'"),
    ],
)
def test_by_the_config_before_any_weights_download(tmp_path, stored, impl, cause):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(ModelRejected, match=cause):
        read_config(tmp_path, impl)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("bloom", {}, "code of its own, such as ALiBi"),
        ("falcon", {"alibi": True}, "mask of its own, as ALiBi"),
        ("gemma2", {"use_bidirectional_attention": True}, "attends to later tokens"),
        ("electra", {}, "between its decoder and its head"),
        ("olmoe", {"hidden_act": "relu"}, "experts of .* activation"),
        ("sarvam_moe", {}, "rearranges the values of .*query_key_value"),
    ],
)
def test_by_the_model(tmp_path, model_type, options, cause):
    with pytest.raises(ModelRejected, match=cause):
        start(make_type(tmp_path, model_type, **options))


def shifts_tokens(own, self, x):
    return own(self, x + 0.1 * x.roll(1, 1) * (torch.arange(x.shape[1]) > 0)[:, None])


def counts_rows(own, self, hidden_states, cache=None, **rest):
    """As Llama 4 does, which shows only far into a sequence."""
    seen = torch.arange(hidden_states.shape[1]) + (cache.get_seq_length() if cache is not None else 0)
    return own(self, hidden_states * (1 + seen // 8000)[:, None], cache=cache, **rest)


def stretches_long_steps(own, self, x, position_ids):
    return own(self, x, position_ids / (2 if position_ids.max() > 8000 else 1))


def caps_unannounced(own, module, q, k, v, mask, scaling, **rest):
    scores = q @ olmo.repeat_kv(k, 2).mT * scaling
    return (((scores / 50).tanh() * 50 + mask).softmax(-1) @ olmo.repeat_kv(v, 2)).transpose(1, 2), None


def attends_in_chunks(own, **arguments):
    return own(**arguments, and_mask_function=lambda batch, head, query, key: query // 4096 == key // 4096)


def squares_logits(own, self, **arguments):
    result = own(self, **arguments)
    result.logits = result.logits + 1e-3 * result.logits**2
    return result


@pytest.mark.parametrize(
    ("owner", "name", "trait", "cause"),
    [
        (olmo.OlmoMLP, "forward", shifts_tokens, r"input of model.layers.0.mlp.gate_proj is .* off"),
        (olmo.OlmoAttention, "forward", counts_rows, r"input of .*q_proj is .* at position 81\d\d"),
        (olmo.OlmoRotaryEmbedding, "forward", stretches_long_steps, r"input of .*o_proj is .* at position \d\d?\."),
        (olmo, "eager_attention_forward", caps_unannounced, "our attention is .* off that of model.layers.0.self_attn"),
        (olmo, "create_causal_mask", attends_in_chunks, "attends in chunks"),
        (olmo.OlmoForCausalLM, "forward", squares_logits, "more to its logits"),
    ],
)
def test_the_check_at_the_start_finds_what_no_config_shows(model, monkeypatch, owner, name, trait, cause):
    """OLMo with one trait stands for a type that is yet to come."""
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: trait(own, *arguments, **named))
    with pytest.raises(ModelRejected, match=cause):
        start(model)


def test_a_window_is_read_from_the_mask_and_tried_at_its_edge(model, monkeypatch):
    own, overlay = olmo.create_causal_mask, lambda batch, head, query, key: key > query - 5000
    monkeypatch.setattr(olmo, "create_causal_mask", lambda **named: own(**named, and_mask_function=overlay))
    assert [layer.window for layer in start(model).engine.runner.decoder.layers] == [5000]
    monkeypatch.setattr("loramux.base_model.transformers_backend.masks.MaskRule.window", lambda *_: 4999)
    with pytest.raises(ModelRejected, match="our attention is"):
        start(model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 2}, "without --tensor-parallel"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts is not for"),
        ({"device": "cuda", "deterministic": True}, "--deterministic is not for"),
        ({"device": "cuda", "lora_backend": "flashinfer"}, "--lora-backend flashinfer is not for"),
        ({"device": "cuda"}, "mlp.gate is 8 by 64.* Use --lora-backend torch"),
    ],
)
def test_flags(tmp_path, settings, cause):
    tiny_config("olmoe", num_hidden_layers=1).save_pretrained(tmp_path)
    settings, config = EngineSettings(model_folder=str(tmp_path), **settings), open_checkpoint(tmp_path).config
    with pytest.raises(ModelRejected, match=cause):
        check_ranks(settings, config)
        check_support(settings, config)


@pytest.mark.soak
def test_longrope_is_served_up_to_its_threshold(tmp_path):
    model = make_type(tmp_path, "phi3", **longrope(8, short=64))
    with pytest.raises(ModelRejected, match=r"LongRoPE .* Use --max-context 64"):
        start(model, model_impl="transformers")
    assert error(generate(model, model_impl="transformers", max_context=64), load_oracle(model)) < TOLERANCE


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}, "changes 'transformer.ln_f'"),
        ("gpt2", {"target_modules": ["c_attn", "wpe"]}, "changes 'transformer.wpe'"),
        ("olmo2", {"modules_to_save": ["model.norm"]}, "changes 'model.norm'"),
        ("phi", {"target_modules": ["fc1"], "bias": "all"}, "changes .*layernorm"),
    ],
)
def test_adapters_that_change_the_models_own_weights(tmp_path, model_type, config, cause):
    model = make_type(tmp_path / "model", model_type, num_hidden_layers=1)
    with pytest.raises(AdapterRejected, match=cause):
        read_adapter(Kind(config).write(model, tmp_path / "adapter"), open_checkpoint(model))


@pytest.mark.soak
def test_added_tokens_where_each_layer_has_an_embedding_too(tmp_path):
    model = make_type(tmp_path / "model", "gemma3n_text")
    adapter = Kind({"target_modules": ["q_proj"]}).write(model, tmp_path / "adapter")
    ends = {f"base_model.model.{name}.weight": torch.ones(260, 64) for name in ("model.embed_tokens", "lm_head")}
    edit_tensors(adapter, lambda tensors: tensors | ends)
    with pytest.raises(AdapterRejected, match=r"adds 2 tokens, .*embed_tokens_per_layer has no rows"):
        read_adapter(adapter, open_checkpoint(model))


def test_nf4_on_transposed_weights(tmp_path):
    tiny_config("gpt2", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ModelRejected, match="--quantize nf4 does not round the Conv1D layers"):
        open_checkpoint(tmp_path, "nf4")
