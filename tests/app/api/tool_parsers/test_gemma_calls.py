"""The grammar of Gemma 4's calls: whatever llguidance lets through it reads back as arguments that fit the schema."""

import json
import random
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import GEMMA, QUOTE, Tool
from loramux.app.api.tool_parsers.gemma_grammar import GemmaGrammar
from loramux.app.api.tool_parsers.gemma_parser import GemmaParser
from loramux.app.api.tool_parsers.grammar import Constraint
from loramux.app.common.errors import Problem
from tests.support.models.tiny import EOS, make_tokenizer

TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
SCHEMA = {
    "type": "object",
    "$defs": {"tree": TREE},
    "properties": {
        "text": {"type": ["string", "null"]},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "minItems": 2},
        "few": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "Unit": {"enum": ["", "C", 3, None, [1, "x"], {"a": False}]},
        "tree": {"anyOf": [{"$ref": "#/$defs/tree"}, {"const": "none"}]},
        "table": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "free": {},
    },
    "required": ["days", "text"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([GEMMA.opener, GEMMA.closer, QUOTE], special_tokens=True)
    return tokenizer.backend_tokenizer


def matcher_for(tokenizer, tool):
    ours = SimpleNamespace(lark_literal=lambda mark: f"<[{tokenizer.token_to_id(mark)}]>")
    grammar = GemmaGrammar(ours, SimpleNamespace(max_grammar_bytes=1 << 20))
    lark = grammar.build(None, Constraint(), Calls({"f": tool}, required=True, parallel=False), GEMMA)
    return LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=EOS), LLMatcher.grammar_from_lark(lark), log_level=0)


def test_any_path_through_the_grammar_fits_the_schema(tokenizer):
    tool, rng, seen = Tool("f", parameters=SCHEMA, strict=True), random.Random(0), set()
    fresh, endings = matcher_for(tokenizer, tool), {tokenizer.token_to_id(mark) for mark in (QUOTE, *":,]}")}
    for _ in range(100):
        matcher, ids = fresh.deep_copy(), []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), None, None, "little")
            )
            ids.append(int(rng.choices(allowed, [len(allowed) / 4 if id in endings else 1 for id in allowed])[0]))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        parser = GemmaParser(None, GEMMA, Calls({"f": tool}, required=True, parallel=True))
        [call] = parser.push(tokenizer.decode(ids, False), last=True).calls
        jsonschema.validate(arguments := json.loads("".join(call.arguments)), SCHEMA)
        seen |= arguments.keys()
    assert seen == SCHEMA["properties"].keys()


@pytest.mark.parametrize(
    ("schema", "keyword"), [({"type": "string", "pattern": "a"}, "pattern"), ({"$ref": "#/absent"}, r"\$ref")]
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(tokenizer, schema, keyword):
    parameters = {"properties": {"x": schema}}
    with pytest.raises(Problem, match=f"`{keyword}` cannot be enforced"):
        matcher_for(tokenizer, Tool("f", parameters=parameters, strict=True))
    ids = tokenizer.encode(f"{GEMMA.opener}call:f{{x:{QUOTE}b{QUOTE}}}{GEMMA.closer}", add_special_tokens=False).ids
    assert matcher_for(tokenizer, Tool("f", parameters=parameters)).consume_tokens(ids)
