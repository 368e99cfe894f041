"""`json_schema` and `regex` on the native route, judged by jsonschema and re."""

import json
import random
import re

import jsonschema
import pytest

from tests.support.models.tiny import VOCAB

LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[é世]{2}$"},
    {"enum": ['a"b', None, 1.5]},
]
COMPACT = {"x-guidance": {"whitespace_flexible": False}}
CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)} | {"20000": {}}


def random_schema(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    one, other = random_schema(rng, depth - 1), random_schema(rng, rng.randrange(depth))
    fields = {"properties": {"größe": one, "b": other}, "required": ["größe"], "additionalProperties": False}
    return rng.choice(
        [{"type": "array", "items": one, "maxItems": 2}, {"anyOf": [one, other]}, {"type": "object"} | fields]
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_choice_fits_its_schema(server, seed):
    schema = random_schema(random.Random(seed), 2) | COMPACT
    body = {"prompt": "x", "adapter_id": [None, "a", "tokens"][seed % 3], "temperature": 1, "seed": seed}
    for choice in server.generate(**body, json_schema=schema, n=4, max_new_tokens=400):
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["text"]), schema)


def test_a_model_that_prefers_blanks_still_ends_its_json(server, world):
    [blank] = world.tokenizer.encode(" ", add_special_tokens=False)
    reply = server.generate(prompt="x", json_schema={"type": "array", "maxItems": 0}, logit_bias={blank: 100})
    assert (reply["text"], reply["finish_reason"]) == ("[" + " " * 40 + "]", "stop")


def test_a_regex_streams_what_it_answers(server):
    pattern = r"^(世界|[à-ü]{3})/\d{2}\n$"
    body = {"messages": [{"role": "user", "content": "x"}], "regex": pattern, "temperature": 1, "seed": 1}
    text = server.generate(**body)["text"]
    assert re.fullmatch(pattern, text, re.ASCII)
    assert "".join(event["text"] for event in server.stream(**body)) == text


def test_an_adapters_added_tokens_count_for_it_alone(server):
    word, end = VOCAB + 2, VOCAB + 1
    body = {"prompt": "x", "regex": "(purr){2}"}
    own = server.generate(**body, adapter_id="tokens", logit_bias={word: 100, end: 100})
    assert (own["text"], own["output_ids"]) == ("purrpurr", [word, word, end])
    other = server.generate(**body, adapter_id="a")
    assert (other["text"], len(other["output_ids"])) == ("purrpurr", 9)


@pytest.mark.parametrize(
    ("constraint", "code", "named"),
    [
        ({"json_schema": {"type": "nope"}}, "invalid_grammar", "Invalid type: nope"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "invalid_grammar", "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "invalid_grammar", "minimum (3)"),
        ({"json_schema": {"$ref": "other.json"}}, "invalid_grammar", "other.json"),
        ({"json_schema": {"$defs": CHAIN, "$ref": "#/$defs/0"}}, "invalid_grammar", "too deep"),
        ({"json_schema": {"patternProperties": {f"^a{n}b": {} for n in range(40_000)}}}, "invalid_grammar", "2 s"),
        ({"json_schema": {"title": "x" * (1 << 20)}}, "invalid_request", "--max-grammar-bytes"),
        ({"regex": "a" * 5000 + "("}, "invalid_grammar", "unclosed group"),
        ({"regex": "a" + "\\" * 3}, "invalid_grammar", "lone backslash"),
        ({"regex": "(?=a)b"}, "invalid_grammar", "look-ahead"),
        ({"regex": r"[^\s\S]"}, "invalid_grammar", "nothing"),
        ({"regex": "a", "json_schema": {}}, "invalid_request", "only one"),
    ],
)
def test_a_refusal_names_its_cause_before_the_stream_starts(server, constraint, code, named):
    reply = server.http.post("/generate", json={"prompt": "x", "stream": True} | constraint)
    assert (reply.status_code, reply.json()["code"]) == (400, code)
    assert named in reply.json()["detail"] and len(reply.text) < 700
