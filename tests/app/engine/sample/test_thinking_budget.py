"""The thinking token budget against a plain reading of its rule, however much of the reply the host has seen."""

import random
from array import array

import msgspec
import torch

from loramux.app.common.sampling_params import SamplingParams, ThinkingBudget, TokenRules
from loramux.app.engine.sample.rows import NewSequence
from loramux.app.engine.sample.sampler import Sampler

CLOSER, OPENERS, VOCAB = 0, [(1,), (2, 1), (3, 2, 3)], 5
PROMPT = [1, 0, 4]


def must_close(reply, budget):
    *earlier, since = bytes(reply).split(bytes([CLOSER]))
    thinking = (budget.opened and not earlier) or since.startswith(tuple(map(bytes, OPENERS)))
    return thinking and len(reply) >= budget.tokens


def test_reasoning_is_closed_at_its_budget_and_other_text_never():
    rng, forced = random.Random(0), 0
    sampler = Sampler(torch.zeros(2, dtype=torch.int64), VOCAB)
    for _ in range(100):
        budget = ThinkingBudget(rng.randrange(6), CLOSER, OPENERS, rng.random() < 0.3)
        rules = msgspec.msgpack.encode(TokenRules(thinking_budget=budget))
        settings = SamplingParams(max_new_tokens=10, rules=rules, repetition_penalty=rng.choice([1, 1.1]))
        known, behind, reply = array("i", PROMPT), array("i", PROMPT), []
        for slot, tokens in enumerate([known, behind]):
            sampler.start(slot, NewSequence(settings, VOCAB, tokens, len(PROMPT)))
        for _ in range(10):
            liked = rng.randrange(reply[-1:] == [CLOSER], VOCAB)
            expected = CLOSER if must_close(reply, budget) else liked
            logits = 50 * torch.eye(VOCAB)[[liked, liked]]
            assert sampler.sample(logits, [0, 1]).read()[0] == [expected] * 2, (budget, reply)
            forced += expected != liked
            behind.extend(reply[-1:])
            known.append(expected)
            reply.append(expected)
    assert forced > 50
