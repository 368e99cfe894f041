"""Model types through the real server, each with an all-linear adapter. Runs on request, with `-m families`."""

import pytest
import torch

from loramux.base_model.implementations import open_checkpoint
from loramux.base_model.loader.hf_config import NATIVE
from tests.support.adapters.kinds import Kind
from tests.support.engine.mixed_parity import ALL_LINEAR, LEAST_EFFECT
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.models.causal_types import make_type
from tests.support.models.tiny import oracle_logprobs
from tests.support.server.serving import serve

pytestmark = pytest.mark.families
ON_ONE_RANK = "ministral3", "glm4_moe_lite", "qwen3_next", "granitemoehybrid"
THROUGH_TRANSFORMERS = "gemma2", "smollm3", "olmo2", "cohere", "starcoder2"


@pytest.mark.parametrize(
    ("model_type", "ranks"), [*((x, 2) for x in NATIVE), *((x, 1) for x in ON_ONE_RANK + THROUGH_TRANSFORMERS)]
)
def test_the_base_and_an_adapter_match_peft(tmp_path, model_type, ranks):
    model = make_type(tmp_path / "model", model_type)
    unadapted = open_checkpoint(model).config.family.unadapted
    kind = Kind(ALL_LINEAR.config | {"exclude_modules": list(unadapted) or None})
    folder, ids = kind.write(model, tmp_path / "adapter"), kind.prompt(model, 70)
    body = {"input_ids": ids, "max_new_tokens": 3, "temperature": 0, "logprobs": True, "prompt_logprobs": True}
    with serve(model, "--tensor-parallel", ranks, "--max-step-tokens", 48, "--max-running", 4) as server:
        server.add("a", folder)
        base, adapted = server.generate(**body), server.generate(**body, adapter_id="a")

    def error(reply, oracle):
        whole = ids + reply["output_ids"]
        expected = oracle_logprobs(oracle, whole)[range(len(whole) - 1), whole[1:]]
        return (torch.tensor(reply["prompt_logprobs"][1:] + reply["output_logprobs"]) - expected).abs().max()

    oracle = kind.oracle(model, folder)
    assert error(adapted, oracle) < TOLERANCE and error(base, oracle) > LEAST_EFFECT
    assert error(base, kind.base(model, torch.float32, "cpu")) < TOLERANCE
