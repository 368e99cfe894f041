"""Requests that a random model answers from a few tokens, so that guesses are often right and often wrong."""

import itertools
import random

import torch

from loramux.app.engine.spec_decode import depths
from tests.support.engine.constraints import TOKENIZER

LETTERS = TOKENIZER.encode("abc", add_special_tokens=False)
FEW = dict.fromkeys(LETTERS, 30.0)  # as `logit_bias`


def spell(length, seed):
    return random.Random(seed).choices(LETTERS, k=length)


def assert_distributed_as(oracle, ids, temperature, replies, tells_one_in):
    """Replies of one length, sampled from FEW. The test must fail if one in so many took its guesses unchecked."""
    texts = list(itertools.product(range(3), repeat=len(replies[0])))
    with torch.no_grad():
        logits = oracle(torch.tensor([ids + [LETTERS[n] for n in text] for text in texts])).logits
    rows = (logits[:, len(ids) - 1 : -1, LETTERS] / temperature).log_softmax(2)
    expected = rows.gather(2, torch.tensor(texts)[:, :, None]).sum((1, 2)).exp() * len(replies)
    drawn = [texts.index(tuple(map(LETTERS.index, reply))) for reply in replies]
    common = expected >= 5

    def p_value(drawn):
        """Of Pearson's test, with the rare texts as one."""
        counts = torch.tensor(drawn).bincount(minlength=len(texts))
        found, due = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
        return torch.special.gammaincc(common.sum() / 2, ((found - due) ** 2 / due.clamp(min=1e-9)).sum() / 2)

    assert p_value(drawn) > 0.01
    favoured = texts.index((0, 1, 2, 0))
    assert p_value([text if n % tells_one_in else favoured for n, text in enumerate(drawn)]) < 1e-4


def guess_at_any_cost(monkeypatch):
    monkeypatch.setattr(depths, "STEP_ROWS", 10_000)
    monkeypatch.setattr(depths.StepCosts, "known", False)
