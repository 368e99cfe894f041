"""In the whole engine, a sequence that yields to sooner ones gets the tokens that it would have got alone."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.lora.memory.extents import aligned
from tests.support.engine.harness import Harness
from tests.support.engine.priorities import Interrupting

SAMPLED = {"max_new_tokens": 30, "temperature": 0.3, "repetition_penalty": 0.7, "logprobs": True}


@pytest.mark.parametrize("scarce", ["request slots", "adapter memory", "nothing, with drafts"])
def test_sitting_out_and_being_displaced_change_no_token(model_folder, adapter, scarce):
    def requests(harness):
        names = enumerate(["a", "b", None, "a"])
        return [harness.request([5 + n, 6, 7] * 9, name, seed=n, prompt_logprobs=True, **SAMPLED) for n, name in names]

    adapters, settings = {"a": adapter, "b": adapter}, {"model_folder": str(model_folder), "kv_memory": 1 << 20}
    alone = Harness(EngineSettings(**settings, adapter_memory=1 << 20), adapters)
    limits = {
        "request slots": {"max_running": 2},
        "adapter memory": {"adapter_memory": aligned(alone.adapters["a"].size)},
        "nothing, with drafts": {"speculate": 4},
    }[scarce]
    busy = Interrupting(EngineSettings(**settings | {"adapter_memory": 1 << 20} | limits), adapters, overlap=True)
    for expected, got in zip(alone.run(requests(alone)), busy.run(requests(busy)), strict=True):
        assert got.tokens == expected.tokens
        torch.testing.assert_close(got.logprobs, expected.logprobs, atol=1e-3, rtol=0)
    assert busy.load.draft_tokens if "speculate" in limits else busy.load.preemptions
