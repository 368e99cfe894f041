"""Past the last attention, a step that has no graph runs only the rows whose hidden states are read."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.base_model.layers.mlp import MlpLayer
from tests.support.engine.harness import Harness
from tests.support.models.tiny import load_oracle, oracle_logprobs


@pytest.mark.parametrize("scored", [False, True])
def test_the_last_mlp_gets_the_wanted_rows(model_folder, adapter, monkeypatch, scored):
    settings = EngineSettings(model_folder=str(model_folder), adapter_memory=1 << 20, max_step_tokens=64)
    harness, rows, multiply = Harness(settings, {"a": adapter}), [], MlpLayer.multiply
    decoder = harness.engine.runner.decoder

    def counted(layer, x, step):
        rows.append((layer is decoder.layers[-1], len(x.values)))
        return multiply(layer, x, step)

    monkeypatch.setattr(MlpLayer, "multiply", counted)
    names, options = ["a", None, "a"], {"max_new_tokens": 1, "logprobs": True, "prompt_logprobs": scored}
    prompts = [list(range(10 * n, 10 * n + length)) for n, length in enumerate((100, 9, 12), 1)]
    results = harness.run([harness.request(ids, name, **options) for ids, name in zip(prompts, names, strict=True)])
    assert sum(count for last, count in rows if last) == (121 if scored else 3)
    for result, name in zip(results, names, strict=True):
        expected = oracle_logprobs(load_oracle(model_folder, name and adapter), result.ids)
        torch.testing.assert_close(result.logprobs, result.expected(expected), atol=1e-3, rtol=0)
