"""Published checkpoints that transformers runs, through the real server. Runs on request, with `-m published`.

It downloads 10 GB. In float32, OLMo needs 9 GB of memory and SmolLM3 needs 16.
"""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from loramux.base_model.loader.download import fetch_model
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.models.tiny import load_oracle, oracle_logprobs, perturb
from tests.support.server.serving import serve


def write_adapter(model, folder):
    """On the base in its stored dtype, which stays a view of its files."""
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_alpha=1)
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    perturb(trained, 0)
    trained.save_pretrained(folder)
    return folder


@pytest.mark.published
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_with_and_without_an_adapter(tmp_path, name):
    model = fetch_model(name)
    tokenizer, adapter = AutoTokenizer.from_pretrained(model), write_adapter(model, tmp_path / "adapter")
    ids = tokenizer.encode("The capital of Italy is Rome, and the capital of France is")
    memory = ("--kv-memory", "64MiB", "--adapter-memory", "128MiB", "--host-adapter-memory", "128MiB")
    with serve(model, *memory, "--max-step-tokens", 8, "--adapter-root", tmp_path) as server:
        server.add("a", adapter)
        body = {"input_ids": ids, "max_new_tokens": 3, "temperature": 0, "logprobs": True, "prompt_logprobs": True}
        base, adapted = server.generate(**body), server.generate(**body, adapters=[{"id": "a"}])
    oracle = load_oracle(model, adapter)

    def error(reply):
        whole = ids + reply["output_ids"]
        expected = oracle_logprobs(oracle, whole)[range(len(whole) - 1), whole[1:]]
        return (torch.tensor(reply["prompt_logprobs"][1:] + reply["output_logprobs"]) - expected).abs().max()

    errors = [error(adapted), error(base)]
    with oracle.disable_adapter():
        errors.append(error(base))
    print(name, "adapter, control and base:", *(f"{each:.1e}" for each in errors))
    assert "Paris" in base["text"]
    assert max(errors[0], errors[2]) < TOLERANCE < errors[1]
