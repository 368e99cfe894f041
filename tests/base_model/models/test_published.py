"""Published checkpoints, whole. Runs on request, with `-m published`: it downloads 8 GB and needs 12 GB of memory."""

import gc

import pytest
from transformers import AutoTokenizer

from loramux.app.common.messages import EngineSettings
from loramux.base_model.loader.download import fetch_model
from tests.support.engine.harness import Harness
from tests.support.models.experts import ROUTERS, STACKS
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs


@pytest.mark.published
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("granite-3.3-2b-instruct", {}),
        ("granite-3.1-1b-a400m-instruct", {"target_modules": ["q_proj"], "target_parameters": [*STACKS, *ROUTERS]}),
    ],
)
def test_granite_with_and_without_an_adapter(tmp_path, name, targets):
    model = fetch_model(f"ibm-granite/{name}")
    tokenizer, adapter = AutoTokenizer.from_pretrained(model), make_adapter(model, tmp_path, lora_alpha=1, **targets)
    gc.collect()
    memory = {"kv_memory": 64 << 20, "adapter_memory": 128 << 20, "max_step_tokens": 64}
    harness = Harness(EngineSettings(model_folder=str(model), **memory), {"a": adapter})
    ids, scored = tokenizer.encode("The capital of France is"), {"logprobs": True, "prompt_logprobs": True}
    base, adapted = harness.run([harness.request(ids, each, max_new_tokens=6, **scored) for each in (None, "a")])
    del harness
    gc.collect()
    oracle = load_oracle(model, adapter)

    def error(result):
        return (result.logprobs - result.expected(oracle_logprobs(oracle, result.ids))).abs().max()

    assert "Paris" in tokenizer.decode(base.tokens)
    assert error(adapted) < 1e-3 < error(base)
    with oracle.disable_adapter():
        assert error(base) < 1e-3
