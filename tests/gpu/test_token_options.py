"""Allowed, banned and named tokens and sampling masks on a GPU, in bfloat16, with graphs and overlapped steps."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from tests.support.engine.harness import Harness
from tests.support.engine.speculation import guess_at_any_cost
from tests.support.engine.token_options import check_options, mixed_requests
from tests.support.models.tiny import load_oracle, make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PAGE = 2 * 2 * 16 * 128 * 2  # bytes


@pytest.mark.parametrize("flags", [{}, {"speculate": 4}, {"deterministic": True}], ids=str)
def test_masks_and_named_logprobs_are_those_of_transformers(tmp_path, monkeypatch, flags):
    guess_at_any_cost(monkeypatch)
    model = make_model(tmp_path, dtype=torch.bfloat16, hidden_size=256, intermediate_size=256)
    sizes = {
        "adapter_memory": 1 << 20,
        "kv_memory": 14 * PAGE,
        "max_running": 16,
        "max_step_tokens": 64,
    }
    harness = Harness(EngineSettings(model_folder=str(model), device="cuda", dtype="bfloat16", **sizes, **flags))
    harness.run(mixed_requests(harness))
    assert harness.load.preemptions
    for result in harness.results.values():
        check_options(result, load_oracle(model), 0.15)
