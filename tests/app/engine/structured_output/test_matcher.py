"""Sequences that share a compiled grammar."""

import random

import pytest
from llguidance import LLParserLimits

from loramux.app.common.errors import Problem
from loramux.app.engine.structured_output import matcher
from loramux.app.engine.structured_output.matcher import CompiledGrammar, Matcher, load_vocabulary
from loramux.app.engine.structured_output.protocol import Start
from tests.support.engine.constraints import grammar
from tests.support.models.tiny import VOCAB, make_tokenizer


def test_a_sequence_is_not_failed_by_the_lexer_states_of_the_others(model_folder, monkeypatch):
    monkeypatch.setattr(matcher, "LIMITS", LLParserLimits(max_lexer_states=400))
    own = grammar(model_folder, "[ab]*a[ab]{20}")  # nearly every text leads to a new state
    vocabulary, letters = load_vocabulary(own.tokenizer_file, own.eos_ids), make_tokenizer().encode("ab")[1:]

    def masks(compiled, seed, length=40):
        sequence, found = Matcher(compiled, Start(0, 0, VOCAB, [], 0)), []
        for token in random.Random(seed).choices(letters, k=length):
            sequence.advance([token])
            found.append(sequence.mask())
        return found

    shared = CompiledGrammar(vocabulary, own)
    for seed in range(30):
        assert masks(shared, seed) == masks(CompiledGrammar(vocabulary, own), seed)
    with pytest.raises(Problem, match="failed after"):
        masks(CompiledGrammar(vocabulary, own), 0, length=1200)
