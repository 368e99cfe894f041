"""The shared pool and sleep in the engine, against transformers with PEFT."""

from functools import partial

import pytest

from loramux.app.common.messages import Sleep, Wake
from loramux.app.engine.runner.device_memory import MemoryUnavailable
from loramux.app.engine.runner.memory import layer_costs
from loramux.base_model.config import ModelRejected
from tests.support.engine.harness import Result
from tests.support.engine.memory import NAMES, contend, record_resizes, shrink_host, sleep_and_wake
from tests.support.engine.pauses import order
from tests.support.engine.scored_runs import TOLERANCE, error, start
from tests.support.models.families import make_family
from tests.support.models.gemma import text_config, write_gemma
from tests.support.models.hybrids import make_hybrid
from tests.support.models.tiny import load_oracle, make_adapter, make_model

CONTEXT = 200
MODELS = {
    "full pages": make_model,
    "windows alone": lambda folder: make_family(folder, "mistral", sliding_window=120),
    "windows and full pages": lambda folder: write_gemma(folder, text_config("E2B", sliding_window=20)),
    "recurrent": make_hybrid,
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.soak] * (n > 0)) for n, k in enumerate(MODELS)])
def test_pages_that_move_for_adapters_and_sequences_that_sleep_give_pefts_results(kind, tmp_path, monkeypatch):
    model = MODELS[kind](tmp_path / "model")
    folder = make_adapter(model, tmp_path / "adapter", r=32)
    roomy = start(model, {"a": folder})
    costs = layer_costs(roomy.engine.runner.decoder, CONTEXT)
    shrink_host(monkeypatch, max(2 * roomy.adapters["a"].size, 3 * costs.least(CONTEXT) // 2))
    sizes = {"adapter_memory": None, "kv_memory": None, "max_context": CONTEXT}
    harness = start(model, dict.fromkeys(NAMES, folder), overlap=True, **sizes)
    resizes = record_resizes(harness)
    results = contend(harness, CONTEXT - 10) + contend(harness, CONTEXT - 20, partial(sleep_and_wake, harness))
    oracles = load_oracle(model), load_oracle(model, folder)
    assert max(error(each, oracles[bool(each.request.adapter)]) for each in results) < TOLERANCE
    assert any(change < 0 for change, _ in resizes) and any(change > 0 and moved for change, moved in resizes)


def test_a_wake_that_finds_the_memory_taken_fails_and_can_be_repeated(model_folder, adapter, monkeypatch):
    harness = start(model_folder, {"a": adapter})
    [expected] = harness.run([harness.request([0, 5, 6], "a")])
    order(harness, Sleep(-1, ["weights", "kv_cache"]))
    waiting = harness.submit(harness.request([0, 5, 6], "a"))

    def refuse(parts):
        raise MemoryUnavailable("Another process has it.")

    with monkeypatch.context() as patch:
        patch.setattr(harness.engine.runner.memory, "restore", refuse)
        harness.results[-2] = refused = Result(None)
        harness.engine.handle(Wake(-2, ["weights", "kv_cache"]))
        harness.run()
    assert (refused.failure.code, refused.failure.detail) == ("memory_unavailable", "Another process has it.")
    assert not waiting.tokens
    order(harness, Wake(-3, ["weights", "kv_cache"]))
    harness.run()
    assert waiting.tokens == expected.tokens


def test_a_host_tier_that_the_machine_cannot_hold_is_refused(model_folder):
    with pytest.raises(ModelRejected, match="Lower --host-kv-memory"):
        start(model_folder, {}, host_kv_memory=1 << 50)
