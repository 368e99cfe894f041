"""A model with no native family, through the real server."""

import psutil
import pytest
import torch
from peft import PeftModel

from tests.support.adapters.kinds import Kind
from tests.support.engine.mixed_parity import ALL_LINEAR
from tests.support.engine.scored_runs import PROMPT, TOLERANCE
from tests.support.models.causal_types import make_type
from tests.support.models.tiny import load_oracle, oracle_logprobs
from tests.support.server.serving import serve


@pytest.mark.soak
def test_gpt2_with_adapters_and_a_mix(tmp_path):
    """None of its tensors has one of our names, which the store and the packer must get past."""
    model = make_type(tmp_path / "model", "gpt2", num_hidden_layers=2)
    kinds = {"a": ALL_LINEAR, "b": Kind({"target_modules": ["wte", "c_fc", "lm_head"]})}
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(kinds.items())}
    oracle = PeftModel.from_pretrained(load_oracle(model), folders["a"], "a")
    oracle.load_adapter(folders["b"], "b")
    norms = Kind({"target_modules": ["c_fc"], "modules_to_save": ["ln_f"]}).write(model, tmp_path / "norms")
    with serve(model, "--max-step-tokens", 16) as server:
        for name, folder in folders.items():
            server.add(name, folder)
        for names in (["a"], ["b"], ["a", "b"], []):
            adapters = {"adapters": [{"id": name, "weight": 1} for name in names]} if names else {}
            reply = server.generate(input_ids=PROMPT, max_new_tokens=1, prompt_logprobs=True, **adapters)
            oracle.base_model.set_adapter(names)
            expected = oracle_logprobs(oracle.eval(), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
            assert (torch.tensor(reply["prompt_logprobs"][1:]) - expected).abs().max() < TOLERANCE, names
        refused = server.http.put("/admin/adapters/norms", json={"source": str(norms)})
        assert refused.status_code == 422 and "transformer.ln_f" in refused.text
        assert not any("libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps())
