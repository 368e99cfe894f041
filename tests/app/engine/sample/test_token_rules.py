"""A model's biases and bans through overlapped, guessing and preempted steps. On the GPU if there is one."""

import json

import pytest
import torch
from transformers.generation import logits_process as processors

from loramux.app.common.messages import EngineSettings
from loramux.app.tokenizer.generation_config import read_generation_config
from tests.support.engine.harness import Harness
from tests.support.engine.speculation import FEW, LETTERS, guess_at_any_cost, spell
from tests.support.models.tiny import load_oracle, make_model, oracle_logprobs

CUDA = torch.cuda.is_available()
NEAR_TIE = 0.25 if CUDA else 1e-3  # in logprob: rounding may put either token first
A, B, C = LETTERS
BIASES = [[[A, B], 4.0], [[C, A, B], -6.0], [[B, B, C], 3.0]]
WORDS = [[A, A, A], [B, C, A], [C, C]]
RULES = {"sequence_bias": BIASES, "bad_words_ids": WORDS, "begin_suppress_tokens": [A, B], "no_repeat_ngram_size": 7}


@pytest.mark.parametrize(("overlap", "speculate"), [(True, 0), (True, 4), (False, 4)])
def test_each_token_is_the_one_that_transformers_would_choose(tmp_path, monkeypatch, overlap, speculate):
    guess_at_any_cost(monkeypatch)
    model = make_model(tmp_path, dtype=torch.bfloat16, hidden_size=256, intermediate_size=256)
    place = {"device": "cuda", "dtype": "bfloat16"} if CUDA else {}
    page = 2 * 2 * 16 * 128 * (2 if CUDA else 4)  # bytes
    sizes = {"adapter_memory": 1 << 20, "kv_memory": 14 * page, "max_running": 16, "max_step_tokens": 64}
    harness = Harness(EngineSettings(model_folder=str(model), speculate=speculate, **place, **sizes), overlap=overlap)
    rules = read_generation_config(json.dumps(RULES).encode()).rules
    results = harness.run(
        harness.request(spell(12 + n, n), max_new_tokens=50, logit_bias=FEW, rules=rules if n else b"")
        for n in range(6)
    )
    assert harness.load.preemptions
    assert not speculate or 0 < sum(result.accepted_tokens for result in results[1:]) < harness.load.draft_tokens

    oracle = load_oracle(model)
    for n, result in enumerate(results):
        start, logprobs = len(result.request.input_ids), oracle_logprobs(oracle, result.ids)
        logprobs[:, LETTERS] += FEW[A]
        chain = [
            processors.SequenceBiasLogitsProcessor(BIASES),
            processors.NoBadWordsLogitsProcessor(WORDS),
            processors.SuppressTokensAtBeginLogitsProcessor([A, B], start),
            processors.NoRepeatNGramLogitsProcessor(7),
        ]
        assert len(result.tokens) == 50
        for at, token in enumerate(result.tokens, start):
            ids, row = torch.tensor([result.ids[:at]]), logprobs[None, at - 1]
            row = processors.LogitsProcessorList(chain if n else [])(ids, row)[0]
            assert row.max() - row[token] < NEAR_TIE
