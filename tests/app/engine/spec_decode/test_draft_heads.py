"""A wrongly wired head is only slow, so its logits are held to other implementations, in a running engine."""

import json
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.core import EngineCore
from loramux.base_model.config import ModelRejected
from loramux.kernels.attention.reference import TorchAttention
from tests.support.engine.constraints import grammar
from tests.support.engine.draft_heads import assert_logits_are, expected_logprobs, watch_head
from tests.support.engine.harness import Harness
from tests.support.engine.speculation import FEW, guess_at_any_cost, spell
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.draft_heads import add_mtp, eagle3_oracle, make_eagle3, mtp_oracle
from tests.support.models.experts import edit_weights, make_moe
from tests.support.models.families import GEMMA, GRANITE, longrope, make_family
from tests.support.models.hybrids import FULL, LINEAR, make_hybrid
from tests.support.models.images import SeeingHarness, make_seeing
from tests.support.models.latent import make_mla
from tests.support.models.listed_families import make_listed
from tests.support.models.tiny import load_oracle, make_adapter, make_model

soak = pytest.mark.soak
LAST_ATTENDS = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
WITH_MTP = {
    "qwen3.5": lambda folder: make_hybrid(folder, **LAST_ATTENDS),
    "qwen3.5 moe": lambda folder: make_hybrid(folder, True, **LAST_ATTENDS),
    "deepseek": lambda folder: make_mla(folder, "v3"),
    "glm": lambda folder: make_moe(folder, "glm4_moe"),
    "glm flash": lambda folder: make_listed(folder, "glm flash"),
    "qwen3 next": lambda folder: make_listed(folder, "qwen3 next", mlp_only_layers=[], **LAST_ATTENDS),
}
FOR_EAGLE = {
    "llama": lambda folder: make_model(folder, num_hidden_layers=3),
    "gemma3": lambda folder: make_family(
        folder, "gemma3_text", num_hidden_layers=3, **GEMMA | {"layer_types": ["sliding_attention"] * 3, "head_dim": 16}
    ),
    "qwen3_moe": lambda folder: make_moe(folder, "qwen3_moe", num_hidden_layers=3),
    "qwen3.5": make_hybrid,
}
TAPPED = [2, 1, 0]  # of three layers


@pytest.fixture
def start(start_guided, tmp_path, monkeypatch):
    guess_at_any_cost(monkeypatch)

    def start(model, overlap=True, **settings):
        if not (adapter := tmp_path / "a").exists():
            make_adapter(model, adapter, target_modules=["o_proj"], lora_alpha=64)
        sizes = {"kv_memory": 8 << 20, "max_running": 24, "max_step_tokens": 24, "speculate": 4}
        return start_guided(overlap, model, adapter, **sizes | settings)

    return start


def run_mixed(harness, count=3, new=12, **options):
    """Prompts in several chunks, beside drafts of which a prediction and the own text make some right."""
    own = {"logit_bias": FEW, "max_new_tokens": new, "temperature": 0.3} | options
    requests = [harness.request(spell(6 + 12 * n, n), "a" if n % 2 else None, seed=n, **own) for n in range(count)]
    return harness.run([replace(each, prediction=spell(12, 0)) for each in requests])


def check(start, model, draft, oracle, **settings):
    harness, plain = start(model, draft=draft, **settings), start(model, speculate=0)
    guesses, expected = watch_head(harness), run_mixed(plain)
    predicted = [replace(each.request, prediction=[*each.tokens[:7], 9, 9]) for each in expected]
    results = [harness.submit(predicted[0])]
    harness.step()  # so the adapter is asked for while the head has yet to follow a step
    results += harness.run(predicted[1:])
    assert [each.tokens for each in results] == [each.tokens for each in expected]
    assert 0 < sum(each.accepted_tokens for each in results) < harness.load.draft_tokens
    models = {None: load_oracle(model), "a": load_oracle(model, model.parent / "a")}
    assert_logits_are(harness, guesses(), oracle, models)
    adapted = next(each for each in guesses() if harness.results[each.id].request.adapter)
    without = expected_logprobs(harness, adapted, oracle, {"a": models[None]})
    assert (without[0, adapted.tokens[0]] - adapted.odds[0].log()).abs() > 0.01


@pytest.mark.parametrize("name", [pytest.param(name, marks=soak if name != "glm" else ()) for name in WITH_MTP])
def test_an_mtp_layer_has_the_logits_of_transformers(start, tmp_path, name):
    model = add_mtp(WITH_MTP[name](tmp_path / "model"))
    check(start, model, "mtp", mtp_oracle(load_oracle(model)))


@pytest.mark.parametrize("name", [pytest.param(name, marks=soak if name != "llama" else ()) for name in FOR_EAGLE])
def test_an_eagle3_head_has_the_logits_of_its_reference(start, tmp_path, name):
    model = FOR_EAGLE[name](tmp_path / "model")
    head = make_eagle3(model, tmp_path / "head")
    check(start, model, str(head), eagle3_oracle(head, TAPPED), overlap=name != "qwen3_moe")


@soak
def test_the_warm_up_of_a_gpu_leaves_no_trace(start, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.engine.harness.EngineCore", partial(EngineCore, warm=True))
    model = add_mtp(WITH_MTP["qwen3.5"](tmp_path / "model"))
    check(start, model, "mtp", mtp_oracle(load_oracle(model)))


@soak
def test_an_mtp_layer_may_be_quantized_with_its_model(start, tmp_path):
    source = add_mtp(WITH_MTP["glm"](tmp_path / "source"))
    quantized, plain = write_quantized(source, tmp_path, FORMATS["w8a16"])
    make_adapter(plain, tmp_path / "a")
    harness, models = start(quantized, draft="mtp"), {None: load_oracle(plain)}
    guesses, _ = watch_head(harness), run_mixed(harness, 1)
    assert_logits_are(harness, guesses(), mtp_oracle(models[None]), models)


@soak
def test_a_head_changes_no_reply_to_images(tmp_path, monkeypatch):
    guess_at_any_cost(monkeypatch)
    model, replies = make_seeing(tmp_path / "model", num_hidden_layers=3), []
    for settings in {}, {"speculate": 4, "draft": str(make_eagle3(model, tmp_path / "head"))}:
        sizes = {"kv_memory": 8 << 20, "adapter_memory": 1 << 20, "max_running": 16, "max_step_tokens": 40}
        harness = SeeingHarness(EngineSettings(model_folder=str(model), **sizes, **settings), overlap=True)
        results = harness.run([harness.request(spell(9, n), max_new_tokens=20) for n in range(2)])
        replies.append([each.tokens for each in results])
    assert replies[0] == replies[1] and harness.load.draft_tokens


@soak
def test_a_pickled_head_reads_the_layers_that_specforge_names(start, tmp_path):
    model = FOR_EAGLE["llama"](tmp_path / "model")
    head = make_eagle3(model, tmp_path / "head", eagle_config={"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]})
    oracle = eagle3_oracle(head, [0, 1, 2])
    torch.save(load_file(head / "model.safetensors"), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    check(start, model, str(head), oracle)


@soak
@pytest.mark.parametrize("shared", [False, True])
def test_a_head_finds_its_kv_after_the_prefix_cache_preemption_and_grammars(start, tmp_path, shared):
    model = add_mtp(WITH_MTP["glm"](tmp_path / "model"))
    harness = start(
        model, draft="mtp", **{"kv_memory": None, "adapter_memory": None} if shared else {"kv_memory": 10 << 14}
    )
    guesses = watch_head(harness)
    first = run_mixed(harness, 4, 30, grammar=grammar(model, "(ab{2,5}c)+"))
    assert shared or harness.load.preemptions
    plain = start(model, speculate=0).run(each.request for each in first)
    assert [each.tokens for each in first] == [each.tokens for each in plain]
    again = harness.run([harness.request(each.ids, each.request.adapter and "a") for each in first[::-1]])
    assert any(each.cached_tokens for each in again)
    models = {None: load_oracle(model), "a": load_oracle(model, tmp_path / "a")}
    later = [each for each in guesses() if each.id > len(first)]
    assert_logits_are(harness, later, mtp_oracle(load_oracle(model)), models)


def test_a_head_guesses_one_token_where_attention_cannot_be_moved_back(start, tmp_path, monkeypatch):
    monkeypatch.setattr(TorchAttention, "verifies", False)
    model = add_mtp(WITH_MTP["deepseek"](tmp_path / "model"))
    harness = start(model, draft="mtp")
    guesses, results, oracle = watch_head(harness), run_mixed(harness, 1), mtp_oracle(base := load_oracle(model))
    assert results[0].accepted_tokens and {len(each.tokens) for each in guesses()} == {1}
    for each in guesses():
        expected = expected_logprobs(harness, each, oracle, {None: base})
        torch.testing.assert_close(each.logits.log_softmax(1), expected, atol=3e-3, rtol=0)


def test_what_cannot_draft_is_refused_with_the_cause(tmp_path):
    model = FOR_EAGLE["llama"](tmp_path / "model")
    heads = (tmp_path / f"head{n}" for n in range(99))

    def refused(cause, draft, model=model, **settings):
        with pytest.raises(ModelRejected, match=cause):
            Harness(EngineSettings(model_folder=str(model), draft=str(draft), **{"speculate": 2} | settings))

    def head(edit=lambda tensors: tensors, **fields):
        return edit_weights(make_eagle3(model, next(heads), **fields), edit)

    refused("has no MTP layer", "mtp")
    refused("--deterministic", "mtp", deterministic=True)
    refused("--speculate 0", "mtp", speculate=0)
    refused("LongRoPE", "mtp", make_family(tmp_path / "long", "phi3", **longrope(8)))
    refused("cannot read the layers of granite", head(), make_family(tmp_path / "g", "granite", **GRANITE))
    refused("not that of an EAGLE-3 head.*draft_vocab_size", model)
    refused("of the kind 'dflash'", head(speculators_model_type="dflash"))
    refused("layers of 'gpt2'", head(model_type="gpt2"))
    refused("of width 32", head(hidden_size=32))
    refused("reads layer 9", head(eagle_aux_hidden_state_layer_ids=[0, 1, 9]))
    refused("tokens that the model does not have", head(lambda tensors: tensors | {"d2t": tensors["d2t"] + 200}))
    refused("no place for: fc.bias", head(lambda tensors: tensors | {"fc.bias": torch.zeros(64)}))
    refused("lacks the tensor d2t", head(lambda tensors: {key: x for key, x in tensors.items() if key != "d2t"}))
    ((pickled := head()) / "model.safetensors").unlink()
    torch.save({"fc.weight": json.JSONDecoder}, pickled / "pytorch_model.bin")
    refused("holds more than tensors", pickled)
