"""Allowed, banned and named tokens and sampling masks, through overlapped, guessing and preempted steps."""

import numpy as np
import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.common.sampling_params import MAX_SAMPLING_MASK, SamplingParams
from loramux.app.engine.sample.logprobs import compute_logprobs
from loramux.app.engine.sample.rows import NewSequence
from loramux.app.engine.sample.sampler import Sampler
from tests.support.engine.harness import Harness
from tests.support.engine.speculation import guess_at_any_cost
from tests.support.engine.token_options import check_options, mixed_requests
from tests.support.models.tiny import load_oracle

PAGE = 2 * 2 * 16 * 32 * 4  # bytes
SIZES = {"adapter_memory": 1 << 20, "kv_memory": 14 * PAGE, "max_running": 16, "max_step_tokens": 16}


@pytest.mark.parametrize(("overlap", "speculate"), [(True, 0), (True, 4)])
def test_masks_and_named_logprobs_are_those_of_transformers(model_folder, monkeypatch, overlap, speculate):
    guess_at_any_cost(monkeypatch)
    harness = Harness(EngineSettings(model_folder=str(model_folder), speculate=speculate, **SIZES), overlap=overlap)
    harness.run(mixed_requests(harness))
    results, oracle = harness.results.values(), load_oracle(model_folder)
    assert harness.load.preemptions
    assert not speculate or sum(result.accepted_tokens for result in results if result.request.sampling.rules)
    for result in results:
        assert len(result.tokens) == 40
        check_options(result, oracle, 1e-4)


def test_with_deterministic_they_do_not_depend_on_the_batch(model_folder):
    harness = Harness(EngineSettings(model_folder=str(model_folder), deterministic=True, **SIZES))
    [alone] = harness.run(mixed_requests(harness, tokens=4)[2:3])
    together = harness.run(mixed_requests(harness, tokens=4)[:3])[2]
    assert (together.scores, together.prompt_scores) == (alone.scores, alone.prompt_scores)


def test_a_mask_keeps_ties_and_is_left_out_only_past_its_limit():
    width = MAX_SAMPLING_MASK + 3
    sampler = Sampler(torch.zeros(3, dtype=torch.int64), width)
    settings = SamplingParams(max_new_tokens=1, temperature=1, top_k=2, logprobs=True, sampling_mask=True)
    logits = torch.full((3, width), -1.0)
    logits[0, [0, 8, width - 1]] = logits[1, 2:] = logits[2, 3:] = 0
    for slot in range(3):
        sampler.start(slot, NewSequence(settings, width, [0], 1))
    _, scores = sampler.sample(logits, [0, 1, 2]).read()
    masks = [np.frombuffer(scores[row].sampling_mask, np.int32).tolist() for row in range(3)]
    assert masks == [[0, 8, width - 1], [], list(range(3, width))]


def test_a_named_token_that_a_row_does_not_have_is_impossible():
    """As is an aLoRA's added token before its invocation."""
    scores = compute_logprobs(torch.zeros(2, 4), torch.tensor([0, 0]), [0, 0], named=[[], [4, 3]]).read()
    assert [np.frombuffer(each.named, np.float32).tolist() for each in scores] == [
        [],
        [-np.inf, np.log(np.float32(0.25))],
    ]
