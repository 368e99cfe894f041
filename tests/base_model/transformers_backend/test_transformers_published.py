"""Published checkpoints that transformers runs, whole. Runs on request, with `-m published`.

It downloads 10 GB. In float32, OLMo needs 8 GB of memory and SmolLM3 needs 15.
"""

import gc

import pytest
from transformers import AutoTokenizer

from loramux.app.common.messages import EngineSettings
from loramux.base_model.loader.download import fetch_model
from tests.support.engine.harness import Harness
from tests.support.engine.scored_runs import SCORED, TOLERANCE, error
from tests.support.models.tiny import load_oracle, make_adapter


@pytest.mark.published
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_with_and_without_an_adapter(tmp_path, name):
    model = fetch_model(name)
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = make_adapter(model, tmp_path, lora_alpha=1, target_modules="all-linear")
    gc.collect()
    memory = {"kv_memory": 64 << 20, "adapter_memory": 128 << 20, "max_step_tokens": 16}
    harness = Harness(EngineSettings(model_folder=str(model), **memory), {"a": adapter})
    ids = tokenizer.encode("The capital of Italy is Rome, and the capital of France is")
    base, adapted = harness.run([harness.request(ids, each, max_new_tokens=4, **SCORED) for each in (None, "a")])
    del harness
    gc.collect()
    oracle = load_oracle(model, adapter)
    errors = [error(adapted, oracle), error(base, oracle)]
    with oracle.disable_adapter():
        errors.append(error(base, oracle))
    print(name, "adapter, control and base:", *(f"{each:.1e}" for each in errors))
    assert "Paris" in tokenizer.decode(base.tokens)
    assert max(errors[0], errors[2]) < TOLERANCE < errors[1]
