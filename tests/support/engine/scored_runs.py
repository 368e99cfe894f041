"""A small engine on a tiny model, and how far its logprobs lie from an oracle's."""

from loramux.app.common.messages import EngineSettings
from tests.support.engine.harness import Harness
from tests.support.models.tiny import oracle_logprobs

TOLERANCE = 1e-3
SCORED = {"logprobs": True, "prompt_logprobs": True}
PROMPT = list(range(5, 45))


def start(model, adapters=None, overlap=None, **settings):
    memory = {"kv_memory": 4 << 20, "adapter_memory": 8 << 20}
    return Harness(EngineSettings(model_folder=str(model), **memory | settings), adapters, overlap)


def generate(model, **settings):
    harness = start(model, **settings)
    return harness.run([harness.request(PROMPT, max_new_tokens=4, **SCORED)])[0]


def error(result, oracle):
    assert result.finish == "length", result.failure
    return (result.logprobs - result.expected(oracle_logprobs(oracle, result.ids))).abs().max()
