"""Window pages and recurrent states in the engine, against transformers with PEFT."""

import random

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine import core
from loramux.app.engine.core import EngineCore
from loramux.app.engine.runner.memory import layer_costs
from loramux.app.engine.structured_output import client
from loramux.base_model.config import ModelRejected
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.engine.constraints import grammar, oracle_embedding
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error, start
from tests.support.engine.speculation import FEW, guess_at_any_cost, spell
from tests.support.models.families import make_family
from tests.support.models.gemma import text_config, write_gemma
from tests.support.models.hybrids import LINEAR, hybrid_config, make_hybrid
from tests.support.models.tiny import load_oracle, make_adapter

MODELS = {
    "windows alone": lambda folder: make_family(folder, "mistral", sliding_window=17),
    "shared caches of two shapes": lambda folder: write_gemma(folder, text_config("E2B", sliding_window=20)),
    "recurrent": make_hybrid,
}


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    """serve(n) starts an engine with the memory of n sequences of full length. check(results) asks PEFT."""
    root = tmp_path_factory.mktemp("state")
    model = MODELS[request.param](root / "model")
    folders = {"a": make_adapter(model, root / "a"), "alora": KINDS["alora"].write(model, root / "alora")}
    oracles = {name: load_oracle(model, folders.get(name)) for name in (None, *folders)}
    costs = layer_costs(start(model).engine.runner.decoder, 512)

    def serve(sequences, **settings):
        memory = int(sequences * costs.least(300))
        return start(model, folders, overlap=True, kv_memory=memory, max_context=300, **settings)

    def check(results):
        for result in results:
            oracle = oracles[result.request.adapter and result.request.adapter.key]
            if pooling := result.request.pooling:
                expected = oracle_embedding(oracle, result.ids, pooling)
                torch.testing.assert_close(result.embedding, expected, atol=TOLERANCE, rtol=0)
            else:
                assert error(result, oracle) < TOLERANCE

    return model, serve, check


@pytest.mark.soak
def test_right_and_wrong_drafts_with_late_masks_and_preemption(served, monkeypatch):
    model, serve, check = served
    rng, receive = random.Random(0), client.GrammarProcess.receive
    guess_at_any_cost(monkeypatch)
    monkeypatch.setattr(core, "MASK_GRACE", 0)
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *args: receive(*args) if rng.random() < 0.8 else [])
    harness, own = serve(2.2, speculate=4), {"logit_bias": FEW, "logprobs": True, "temperature": 0.3}
    asked = [(70, None), (60, None), (40, grammar(model, "[a-c]{99}")), (80, None), (70, None)]
    requests = [
        harness.request(spell(50, n), "a" if n % 2 else None, grammar=guide, max_new_tokens=count, seed=n, **own)
        for n, (count, guide) in enumerate(asked)
    ]
    try:
        results = harness.run(requests)
    finally:
        harness.engine.structured_output.worker.close()
    later = harness.run([harness.request(each.ids, max_new_tokens=2, logprobs=True) for each in results[::2]])
    check(results + later)
    assert 30 < sum(each.accepted_tokens for each in results) < harness.load.draft_tokens - 30


@pytest.mark.soak
def test_chunks_preemption_and_late_masks_in_little_memory(served, monkeypatch):
    model, serve, check = served
    rng, receive = random.Random(0), client.GrammarProcess.receive
    monkeypatch.setattr(core, "MASK_GRACE", 0)
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *args: receive(*args) if rng.random() < 0.5 else [])
    harness = serve(1.6, max_step_tokens=90)
    missed = harness.record_missed_masks()
    guided = {"grammar": grammar(model, "[a-z]{99}"), "max_new_tokens": 12}
    asked = [(length, {"max_new_tokens": 45}) for length in (3, 3, 3, 90, 80)]
    asked += [(250, SCORED), (1, guided), (130, guided), (99, {"pooling": "mean"})]
    requests = [
        harness.request(Kind().prompt(model, 250, n)[:length], "a" if n % 2 else None, **{"logprobs": True} | own)
        for n, (length, own) in enumerate(asked)
    ]
    try:
        check(harness.run(requests))
    finally:
        harness.engine.structured_output.worker.close()
    assert harness.load.preemptions and len(missed) > 2 and not harness.load.used_pages


def test_later_turns_a_common_start_and_alora_resume_from_the_cache(served):
    model, serve, check = served
    harness, system = serve(12), Kind().prompt(model, 140)

    def ask(ids, adapter=None, **settings):
        [result] = harness.run([harness.request(ids, adapter, **{"max_new_tokens": 2, "logprobs": True} | settings)])
        check([result])
        return result

    first = ask(system + Kind().prompt(model, 40, 1), max_new_tokens=16)
    assert ask([*first.ids, *range(20, 40)]).cached_tokens == 192
    assert ask(system + Kind().prompt(model, 100, 2)).cached_tokens == 128
    assert ask(system + [7] * 9, pooling="last", max_new_tokens=0).cached_tokens == 128
    invoked = system + KINDS["alora"].prompt(model)
    assert ask(invoked, "alora", adapter_start=KINDS["alora"].adapter_start(invoked)).cached_tokens >= 128
    assert ask(system, "a").cached_tokens == 0


def test_too_little_memory_for_recurrent_states_is_refused(tmp_path):
    with pytest.raises(ModelRejected, match=r"holds 0 tokens beside 3 recurrent states of 11264 bytes.* 50176 bytes"):
        start(make_hybrid(tmp_path), kv_memory=40_000)


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"num_hidden_layers": 1, "layer_types": [LINEAR]}, {}, "no attention layer"),
        ({}, {"max_context": 513}, "the model has 512 positions"),
    ],
)
def test_what_the_config_rules_out_is_refused_without_the_weights(tmp_path, changes, settings, cause):
    hybrid_config(**changes).save_pretrained(tmp_path)
    with pytest.raises(ModelRejected, match=cause):
        EngineCore(EngineSettings(model_folder=str(tmp_path), **settings), torch.empty(0))
