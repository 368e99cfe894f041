"""Requests that name, allow and ban tokens, and what transformers makes of those options."""

import math

import msgspec
import numpy as np
import torch
from transformers.generation import logits_process as processors

from loramux.app.common.sampling_params import TokenRules
from tests.support.engine.speculation import LETTERS, spell
from tests.support.models.tiny import oracle_logprobs

A, B, C = LETTERS
WORDS = [(A, A, A), (B, C, A), (C, C)]
RULES = msgspec.msgpack.encode(TokenRules(allowed=LETTERS, sequence_bias=[(word, -math.inf) for word in WORDS]))
TEMPERATURE, PENALTY = 0.3, 1.2


def mixed_requests(harness, tokens=40):
    """Every other one uses the options, so that each batch has both kinds of row."""
    plain = {"max_new_tokens": tokens, "temperature": TEMPERATURE, "repetition_penalty": PENALTY, "logprobs": True}
    return [
        harness.request(spell(12 + n, n), n=2, seed=10 * n, **plain)
        if n % 2
        else harness.request(
            spell(12 + n, n), n=2, seed=10 * n, **plain,
            rules=RULES, logprob_token_ids=[C, 7, 200][: 1 + n // 2], sampling_mask=True, prompt_logprobs=True,
        )
        for n in range(6)
    ]  # fmt: skip


def check_options(result, oracle, tolerance):
    named, start = result.request.sampling.logprob_token_ids, len(result.request.input_ids)
    if not named:
        assert not any(score.named or score.sampling_mask for score in result.scores)
        return
    logprobs = oracle_logprobs(oracle, result.ids)[:-1]
    found = np.stack([np.frombuffer(score.named, np.float32) for score in result.prompt_scores + result.scores])
    torch.testing.assert_close(torch.from_numpy(found), logprobs[:, named], atol=tolerance, rtol=0)
    chain = processors.LogitsProcessorList(
        [
            processors.RepetitionPenaltyLogitsProcessor(PENALTY),
            processors.NoBadWordsLogitsProcessor([list(word) for word in WORDS]),
            processors.PrefixConstrainedLogitsProcessor(lambda *_: LETTERS, 1),
            processors.TemperatureLogitsWarper(TEMPERATURE),
        ]
    )
    with torch.no_grad():
        logits = oracle(input_ids=torch.tensor([result.ids])).logits[0].float()
    for at, (token, score) in enumerate(zip(result.tokens, result.scores, strict=True), start):
        row = chain(torch.tensor([result.ids[:at]]), logits[None, at - 1])[0].log_softmax(0)
        assert np.frombuffer(score.sampling_mask, np.int32).tolist() == row.isfinite().nonzero()[:, 0].tolist()
        assert abs(score.sampling_logprob - row[token]) < 2 * tolerance / TEMPERATURE
