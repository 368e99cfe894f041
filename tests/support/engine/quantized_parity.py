"""What it means on a CPU for a quantized model to match PEFT."""

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import KINDS, misscaled
from tests.support.engine.harness import Harness
from tests.support.models.quantized import round_activations
from tests.support.models.tiny import load_oracle, oracle_logprobs

SCORED = {"max_new_tokens": 2, "logprobs": True, "prompt_logprobs": True}


def assert_matches_peft(folder, plain, root, rounding=lambda module: None, **settings):
    """The base, LoRA and DoRA in one batch. `plain` holds the same weights dequantized."""
    adapters = {name: KINDS[name].write(plain, root / name) for name in ("plain", "dora")}
    harness = Harness(EngineSettings(model_folder=str(folder), dtype="float32", **settings), adapters)
    # An activation within float32's error of a tie can round either way, and spoils its sequence.
    count, needed = (10, 6) if rounding("model.layers.0.self_attn.q_proj") else (2, 2)
    names = [None, *adapters]
    results = harness.run(
        [harness.request(range(n + 2, n + 5), name, **SCORED) for n in range(count) for name in names]
    )

    def errors(name, adapter):
        oracle = round_activations(load_oracle(plain, adapter), rounding)
        own = results[names.index(name) :: len(names)]
        return sorted((r.logprobs - r.expected(oracle_logprobs(oracle, r.ids))).abs().max().item() for r in own)

    for name in names:
        assert errors(name, adapters.get(name))[needed - 1] < 1e-3, name
    assert errors("plain", misscaled(adapters["plain"], root / "off"))[0] > 1e-3
