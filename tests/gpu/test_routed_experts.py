"""Routed experts on a GPU, through graphs, padded rows, overlapped steps and drafts."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Harness
from tests.support.engine.routed_experts import oracle_experts, returned_experts, rollouts
from tests.support.engine.speculation import guess_at_any_cost
from tests.support.models.experts import ATTENTION, ROUTERS, STACKS, make_moe, stacked
from tests.support.models.gpu_shapes import MOE_SHAPE, QWEN_MODEL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
KIND = Kind(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION))
AGREED = 0.75  # of a request's choices of 8 among 16. bfloat16 turns the close ones, and misplaced rows agree in few


@pytest.mark.parametrize("flags", [{}, {"speculate": 3}, {"deterministic": True}], ids=str)
def test_they_are_the_routers_choices_in_peft(tmp_path, monkeypatch, flags):
    guess_at_any_cost(monkeypatch)
    model = make_moe(tmp_path / "model", "qwen3_moe", torch.bfloat16, **MOE_SHAPE | QWEN_MODEL)
    adapter = KIND.write(model, tmp_path / "a")
    oracles = {None: KIND.base(model, torch.float32, DEVICE), "a": KIND.oracle(model, adapter, device=DEVICE)}
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 64 << 20, "max_running": 16, "max_step_tokens": 70}
    place = {"device": DEVICE, "dtype": "bfloat16", "enable_return_routed_experts": True}
    harness = Harness(EngineSettings(model_folder=str(model), **place, **sizes, **flags), {"a": adapter})
    for result in rollouts(harness):
        request, found = result.request, returned_experts(harness, result)
        expected = oracle_experts(oracles[request.adapter and request.adapter.key], result.ids)
        agreed = (found == expected[request.routed_from : -1]).all(2)
        assert agreed.mean() > AGREED and agreed[-30:].mean() > AGREED
        assert (found == expected[request.routed_from + 1 :]).all(2).mean() < AGREED
