"""On a GPU, with graphs: a head's guesses are within twice the error of its oracle in bfloat16."""

from functools import partial

import pytest
import torch
from msgspec.structs import replace

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import Kind
from tests.support.engine.draft_heads import expected_logprobs, watch_head
from tests.support.engine.harness import Harness
from tests.support.engine.speculation import FEW, guess_at_any_cost, spell
from tests.support.models.draft_heads import add_mtp, eagle3_oracle, make_eagle3, mtp_oracle
from tests.support.models.families import make_family
from tests.support.models.gpu_shapes import DENSE_SHAPE, HYBRID_DENSE, LATENT_SHAPE
from tests.support.models.hybrids import FULL, LINEAR, make_hybrid
from tests.support.models.latent import make_mla

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, DTYPE = "cuda", torch.bfloat16
ADAPTER = Kind({"target_modules": ["o_proj"], "lora_alpha": 128})
MODELS = {  # and the most tokens that their heads guess
    "eagle3": (partial(make_family, model_type="llama", num_hidden_layers=3, **DENSE_SHAPE), 4),
    "qwen3.5": (partial(make_hybrid, num_hidden_layers=2, layer_types=[LINEAR, FULL], **HYBRID_DENSE), 4),
    "deepseek": (partial(make_mla, name="v3", num_attention_heads=16, num_key_value_heads=16, **LATENT_SHAPE), 1),
}
CHECKED = 40  # of the guesses


@pytest.mark.parametrize("name", MODELS)
def test_a_head_guesses_beside_prompts_and_adapters(tmp_path, monkeypatch, name):
    guess_at_any_cost(monkeypatch)
    make, most = MODELS[name]
    with torch.device(DEVICE):
        model = make(tmp_path / "model", dtype=DTYPE, **{"q_lora_rank": 256} if name == "deepseek" else {})
    if name == "eagle3":
        draft = make_eagle3(model, tmp_path / "head", 128, num_attention_heads=16, num_key_value_heads=4, head_dim=128)
    else:
        model, draft = add_mtp(model), "mtp"
    folder = ADAPTER.write(model, tmp_path / "a")
    place = {"model_folder": str(model), "device": DEVICE, "dtype": "bfloat16", "speculate": 5, "draft": str(draft)}
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 256 << 20, "max_running": 48, "max_step_tokens": 96}
    harness = Harness(EngineSettings(**place, **sizes), {"a": folder}, overlap=True)
    listed, results = watch_head(harness), []
    for n in range(8):
        ids, own = Kind().prompt(model, 20 + 19 * n, n) + spell(12, n), {"logit_bias": FEW, "max_new_tokens": 40}
        request = harness.request(ids, "a" if n % 2 else None, seed=n, temperature=0.5 * (n % 3), **own)
        results.append(harness.submit(replace(request, prediction=spell(40, n))))
        for _ in range(3):
            harness.step()
    harness.run()
    guesses = listed()
    assert 10 < sum(each.accepted_tokens for each in results) < harness.load.draft_tokens
    assert max(len(each.tokens) for each in guesses) == most
    guesses = guesses[:: len(guesses) // CHECKED]

    def logprobs(dtype, adapted=True):
        """The oracle's, of the tokens that were guessed, and how far those are behind its likeliest."""
        base = Kind().base(model, dtype, DEVICE)
        models = {None: base, "a": ADAPTER.oracle(model, folder, dtype, DEVICE) if adapted else base}
        oracle = mtp_oracle(base) if draft == "mtp" else eagle3_oracle(draft, [2, 1, 0], dtype, DEVICE)
        rows = torch.cat([expected_logprobs(harness, each, oracle, models) for each in guesses])
        chosen = rows[range(len(rows)), [token for each in guesses for token in each.tokens]]
        return chosen, rows.amax(1) - chosen

    exact, behind = logprobs(torch.float32)
    found = torch.cat([each.odds for each in guesses]).log(), logprobs(DTYPE)[0], logprobs(torch.float32, False)[0]
    ours, theirs, unadapted = ((each - exact).abs().quantile(0.8).item() for each in found)  # routers have near ties
    print(f"{name}: {ours:.4f} against {theirs:.4f}, and {unadapted:.4f} without the adapter, over {len(exact)} tokens")
    assert ours <= 2 * theirs < unadapted
    assert behind.quantile(0.9) <= 2 * theirs
