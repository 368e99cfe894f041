"""Sequences that share a compiled grammar."""

import random

import pytest
from llguidance import LLParserLimits
from tokenizers import Tokenizer, decoders, models

from loramux.app.common.errors import Problem
from loramux.app.common.messages import Grammar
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


@pytest.mark.parametrize(
    ("kind", "text"),
    [("regex", '"ab"'), ("json_schema", '{"const": "ab"}'), ("lark", '%llguidance {}\nstart: "\\"ab\\""')],
)
def test_forced_text_may_be_split_in_any_way_if_tokens_are_not_forced(tmp_path, kind, text):
    tokens = ["a", "</s>", "b", '"', '"a', '"ab', '"b']
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [('"', "a"), ('"a', "b")]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def first(forces_tokens):
        own = Grammar(kind, text, str(tmp_path / "tokenizer.json"), (1,), forces_tokens)
        compiled = CompiledGrammar(load_vocabulary(own.tokenizer_file, own.eos_ids), own)
        [mask] = Matcher(compiled, Start(0, 0, len(tokens), [], 0)).mask()
        return [token for id, token in enumerate(tokens) if mask >> id & 1]

    assert first(True) == ['"ab']
    assert first(False) == ['"', '"a', '"ab']
