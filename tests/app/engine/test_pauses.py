"""A pause or a reset changes no result, whether steps overlap or have draft tokens and grammars."""

import pytest

from loramux.app.engine import core
from tests.support.engine.constraints import grammar
from tests.support.engine.pauses import run_with_pauses
from tests.support.engine.speculation import FEW, guess_at_any_cost, spell


@pytest.mark.parametrize(("overlap", "speculate"), [(True, 0), (False, 4), (True, 4)])
def test_pauses_and_resets_change_no_result(start_guided, model_folder, monkeypatch, overlap, speculate):
    guess_at_any_cost(monkeypatch)
    monkeypatch.setattr(core, "MASK_GRACE", 60)
    harness = start_guided(overlap, speculate=speculate, kv_memory=1 << 20, max_running=32)

    def requests():
        options = {"max_new_tokens": 60, "logit_bias": FEW, "temperature": 0.7, "frequency_penalty": 0.1}
        guides = [None, None, grammar(model_folder, r"(ab{2,5}c)+") if speculate else None]
        return [
            harness.request(spell(20 + n, n), "a" if n else None, grammar=guide, seed=n, logprobs=True, **options)
            for n, guide in enumerate(guides)
        ]

    for plain, paused in zip(harness.run(requests()), run_with_pauses(harness, requests(), every=2), strict=True):
        assert paused.tokens == plain.tokens
        assert paused.logprobs.tolist() == pytest.approx(plain.logprobs.tolist(), abs=1e-4)
