"""The parser of an assistant's turn, on text alone."""

import json
import random
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from loramux.app.api.tool_parsers import formats
from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import (
    GEMMA,
    LLAMA,
    MISTRAL,
    MISTRAL_ARGS,
    QUOTE,
    QWEN,
    QWEN_XML,
    Thinking,
    Tool,
)
from loramux.app.api.tool_parsers.grammar import Constraint, TurnGrammar
from loramux.app.api.tool_parsers.parameters import parameters_of
from loramux.app.api.tool_parsers.parser import TurnParser
from loramux.app.api.tool_parsers.turn import GRAMMARS, PARSERS
from loramux.app.common.errors import Problem
from tests.support.adapters.actors import BEGIN, CALL, CALLED, END, SEP
from tests.support.models.tiny import EOS, make_tokenizer
from tests.support.server.parsing import TOOLS, parse_with

FORMATS = [*formats.SIGNS, formats.TAUGHT]
THINK = Thinking("<think>", "</think>")
SCRAPS = [
    *dict.fromkeys(mark for format in FORMATS for mark in formats.call_marks(format)),
    *("```json", "```"),
    *("<think>", "</think>", "<function=f>", "</function>", "<parameter=s>", "</parameter>", "<|python_tag|>"),
    *('{"name": "f"', ', "arguments": ', '{"s": "', "f", "é", " ", "\n", *'{}[]"\\,:;<'),
]


def parse(pieces, format, thinking=THINK, tools=TOOLS):
    calls = Calls(tools, required=False, parallel=True, parameters=parameters_of(tools.values()) if format.tags else {})
    return parse_with(PARSERS.get(format.body, TurnParser)(thinking, format, calls), pieces)


def as_gemma(value):
    if isinstance(value, dict):
        members = (f"{key if key.isalpha() else as_gemma(key)}:{as_gemma(each)}" for key, each in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else str(value)  # as in Jinja, null is None


def write(format, arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    xml = f"<parameter=s>\n{arguments['s']}\n</parameter>\n<parameter=v>\n{json.dumps(arguments['v'])}\n</parameter>"
    values = arguments | {"v": json.dumps(arguments["v"])}
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in values.items())
    return {
        formats.GLM_XML: f"<tool_call>f\n{pairs}</tool_call>",
        formats.GLM: f"f\n{text}",
        formats.DEEPSEEK: f"{BEGIN}{CALL}f{SEP}{text}{CALLED}{END}",
        formats.DEEPSEEK_FENCED: f"{BEGIN}{CALL}function{SEP}f\n```json\n{text}\n```{CALLED}{END}",
        formats.GRANITE: f'<|tool_call|>[{{"name": "f", "arguments": {text}}}]',
        formats.PHI: f'<|tool_call|>[{{"name": "f", "arguments": {text}}}]<|/tool_call|>',
        formats.TAUGHT: f'```json\n[{{"name": "f", "arguments": {text}}}]\n```',
        LLAMA: f'{{"name": "f", "parameters": {text}}}',
        QWEN: f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>',
        QWEN_XML: f"<tool_call>\n<function=f>\n{xml}\n</function>\n</tool_call>",
        MISTRAL: f'[TOOL_CALLS][{{"name": "f", "arguments": {text}, "id": "abcdefghi"}}]',
        MISTRAL_ARGS: f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{text}",
        GEMMA: f"<|tool_call>call:f{as_gemma(arguments)}<tool_call|>",
    }[format]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.opener + format.body)
def test_where_a_turn_is_cut_changes_nothing(format):
    rng = random.Random(0)
    for _ in range(300):
        text = write(format, {"s": "x", "v": [1]}) * rng.randrange(3)
        for scrap in rng.choices(SCRAPS, k=rng.randrange(8)):
            at = rng.randint(0, len(text))
            text = text[:at] + scrap + text[at + rng.randrange(3) :]
        thinking = rng.choice([None, THINK, Thinking("<think>", "</think>", opened=True)])
        reasoning, content, calls = parse([text], format, thinking)
        assert parse([*text, ""], format, thinking) == (reasoning, content, calls), text
        assert calls or thinking or content == text  # what is no call is not lost


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.opener + format.body)
def test_marks_within_arguments_stay_text(format):
    rng, scraps = random.Random(1), [scrap for scrap in SCRAPS if scrap not in ("</parameter>", "</arg_value>", QUOTE)]
    for _ in range(100):
        arguments = {"s": "".join(rng.choices(scraps, k=4)), "v": {"".join(rng.choices(scraps, k=2)): [None, 1.5]}}
        reasoning, content, calls = parse([f"<think>\nHm.\n</think>\n\n{write(format, arguments)}"], format)
        assert (reasoning, content, [(name, json.loads(text)) for name, text in calls]) == (
            "Hm.",
            "",
            [("f", arguments)],
        )


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.opener + format.body)
def test_no_part_of_a_call_that_is_cut_short_is_content(format):
    text = write(format, {"s": "x", "v": [1]})
    for end in range(len(text)):
        _, content, calls = parse([text[:end]], format)
        assert content == ("" if calls else text[:end]), text[:end]


@pytest.mark.parametrize("format", [*formats.SIGNS], ids=lambda format: format.opener + format.body)
@pytest.mark.parametrize("required", [True, False])
def test_a_grammar_takes_a_call_as_models_write_it_only_if_it_fits(format, required):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(formats.call_marks(format)), special_tokens=True)
    marks = {mark: f"<[{id}]>" for mark, id in tokenizer.get_added_vocab().items()}
    ours = SimpleNamespace(lark_literal=lambda mark: marks.get(mark, json.dumps(mark)))
    settings = SimpleNamespace(max_grammar_bytes=1 << 20)
    properties = {"s": {"$ref": "#/$defs/s"}, "v": {"type": "array", "items": {"$ref": "#/$defs/n"}}}
    schema = {"properties": properties, "required": ["s"], "$defs": {"s": {"enum": ["x"]}, "n": {"type": "integer"}}}
    tools = {"f": Tool("f", parameters=schema, strict=True)}
    calls = Calls(tools, required, parallel=True, parameters=parameters_of(tools.values()))
    grammar = GRAMMARS.get(format.body, TurnGrammar)(ours, settings)
    lark = LLMatcher.grammar_from_lark(grammar.build(None, Constraint(), calls, format))
    fresh = LLMatcher(LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=EOS), lark, log_level=0)

    def takes(text):
        matcher = fresh.deep_copy()
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

    assert takes(write(format, {"s": "x", "v": [1]})), fresh.get_error()
    assert not takes(write(format, {"s": "y", "v": [1]})) and not takes(write(format, {"s": "x", "v": [True]}))
    assert takes("f is fine.") != required


@pytest.mark.parametrize("format", [LLAMA, formats.PHI, formats.GLM, formats.TAUGHT], ids=lambda format: format.body)
def test_only_one_of_the_tools_is_called_without_marks(format):
    for text in '{"name": "Ada", "age": 3}', '{"answer": {"name": "f"}}', "Use {braces}.", "g\n{}", "```json\n[1]\n```":
        assert parse([text], format) == ("", text, [])


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
DEFINED = {"a/b": TEXT, "far": {"allOf": [{"$ref": "#/$defs/a~1b"}]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
TYPED = [  # a schema, what the model writes, and the value
    (TEXT, "42", "42"),
    (TEXT, '"quoted"', '"quoted"'),
    (TEXT, "None", "None"),
    ({}, "42", 42),
    ({"pattern": "^4"}, "42", "42"),
    (NUMBER, "many", "many"),
    ({"$ref": "#/$defs/far"}, "true", "true"),
    ({"$ref": "#/properties/other/anyOf/0"}, "[1]", "[1]"),
    ({"$ref": "#/$defs/loop"}, "1", 1),
    ({"$ref": "#/absent"}, "1", 1),
    ({"enum": ["1", 2]}, "1", "1"),
    ({"enum": ["1", 2]}, "2", 2),
    ({"enum": ["1", "2"]}, "3", "3"),
    ({"const": "null"}, "null", "null"),
    (TEXT | {"nullable": True}, "null", None),
    (TEXT | {"default": "null"}, "null", "null"),
    ({"type": ["string", "null"]}, "None", None),
    ({"type": ["string", "null"]}, "42", "42"),
    ({"type": ["string", "integer"]}, "42", 42),
    ({"type": ["string", "integer"]}, "4.2", "4.2"),
    ({"oneOf": [TEXT, {"type": "array"}]}, "[1]", [1]),
    ({"allOf": [{"type": ["string", "integer"]}, {"anyOf": [TEXT, {"type": "null"}]}]}, "42", "42"),
]


def typed(parameters, text):
    tools = {"f": Tool("f", parameters=parameters)}
    call = f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    other = f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    parsed = parse([call], QWEN_XML, None, tools)
    assert parsed == parse([other], formats.GLM_XML, None, tools)
    return json.loads(parsed[2][0][1])["x"]


def test_the_schema_says_whether_a_bare_value_is_a_string():
    for schema, text, value in TYPED:
        parameters = {"properties": {"x": schema, "other": {"anyOf": [TEXT]}}, "$defs": DEFINED}
        assert repr(typed(parameters, text)) == repr(value), schema
    own = {"properties": {"x": TEXT}}
    for parameters in {"$ref": "#/$defs/d", "$defs": {"d": own}}, {"oneOf": [{}, own]}, {"additionalProperties": TEXT}:
        assert typed(parameters, "42") == "42"


def test_a_schema_that_stands_for_a_vast_one_is_followed_once_or_refused():
    def doubling(depth):
        defined = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in "ab"]} for n in range(depth)}
        return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": defined | {f"d{depth}": TEXT}}

    assert typed(doubling(30), "42") == "42"
    with pytest.raises(Problem, match="64 deep"):
        typed(doubling(3000), "42")
    wide = {f"p{n}": {"$ref": "#/$defs/d"} for n in range(1000)}
    with pytest.raises(Problem, match="choices in all"):
        typed({"properties": wide, "$defs": {"d": {"enum": list(range(1000))}}}, "42")


@pytest.mark.parametrize(("end", "opened"), [("model\n", False), ("<|channel>thought\n", True), ("<channel|>", None)])
def test_gemmas_prompt_may_open_or_close_its_reasoning(end, opened):
    ours = SimpleNamespace(backend=SimpleNamespace(decode=lambda *_: end))
    assert getattr(formats.thinking("<|channel>", ours, []), "opened", None) == opened
