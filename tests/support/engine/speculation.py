"""Requests that a random model answers from a few tokens, so that guesses are often right and often wrong."""

import random

from loramux.app.engine.spec_decode import drafter
from tests.support.engine.constraints import TOKENIZER

LETTERS = TOKENIZER.encode("abc", add_special_tokens=False)
FEW = dict.fromkeys(LETTERS, 30.0)  # as `logit_bias`


def spell(length, seed):
    return random.Random(seed).choices(LETTERS, k=length)


def guess_at_any_cost(monkeypatch):
    monkeypatch.setattr(drafter, "STEP_ROWS", {"cpu": 10_000, "cuda": 10_000})
    monkeypatch.setattr(drafter, "STALL", 0.05)  # enough that a load still goes in and out of the overlap
