"""As `scored_runs`, with memory for many adapters, and with each token's alternatives compared too."""

import torch

from loramux.app.common.messages import EngineSettings
from tests.support.engine.harness import Harness

SCORING = {"max_new_tokens": 4, "logprobs": True, "prompt_logprobs": True, "top_logprobs": 20}


def start(model, adapters, **settings):
    memory = {"kv_memory": 16 << 20, "adapter_memory": 32 << 20}
    return Harness(EngineSettings(model_folder=str(model), **memory, **settings), adapters)


def error(result, expected):
    """The largest difference from the oracle's logprobs, over the sequence's tokens and their alternatives."""
    assert result.finish == "length", result.failure
    scores = result.prompt_scores + result.scores
    ids, logprobs = (torch.tensor([[top[n] for top in score.top] for score in scores]) for n in (0, 1))
    alternatives = (logprobs - expected[:-1].gather(1, ids)).abs().max()
    return max(alternatives, (result.logprobs - result.expected(expected)).abs().max())
