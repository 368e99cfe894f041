"""The parser of an assistant's turn, on text alone."""

import json
import random
from types import SimpleNamespace

import pytest

from loramux.app.api.assistant import formats
from loramux.app.api.assistant.formats import GEMMA, LLAMA, MISTRAL, MISTRAL_ARGS, QUOTE, QWEN, QWEN_XML, Thinking, Tool
from loramux.app.api.assistant.gemma_parser import GemmaParser
from loramux.app.api.assistant.parser import TurnParser

FORMATS = [LLAMA, QWEN, QWEN_XML, MISTRAL, MISTRAL_ARGS, GEMMA]
THINK = Thinking("<think>", "</think>")
TOOLS = {"f": Tool("f", parameters={"properties": {"s": {"type": "string"}, "v": {}}})}
SCRAPS = [
    *formats.CALL_MARKS,
    *("<think>", "</think>", "<function=f>", "</function>", "<parameter=s>", "</parameter>", "<|python_tag|>"),
    *('{"name": "f"', ', "arguments": ', '{"s": "', "f", "é", " ", "\n", *'{}[]"\\,:;<'),
]


def parse(pieces, format, thinking=THINK):
    return parse_with((GemmaParser if format == GEMMA else TurnParser)(thinking, format, TOOLS), pieces)


def parse_with(parser, pieces):
    reasoning, content, calls = "", "", []
    for n, piece in enumerate(pieces):
        parts = parser.push(piece, last=n == len(pieces) - 1)
        reasoning, content = reasoning + "".join(parts.reasoning), content + "".join(parts.content)
        for call in parts.calls:
            if call.name is not None:
                calls.append([call.name, ""])
            calls[call.index][1] += "".join(call.arguments)
    return reasoning, content, calls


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
    return {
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
    rng, scraps = random.Random(1), [scrap for scrap in SCRAPS if scrap not in ("</parameter>", QUOTE)]
    for _ in range(100):
        arguments = {"s": "".join(rng.choices(scraps, k=4)), "v": {"".join(rng.choices(scraps, k=2)): [None, 1.5]}}
        reasoning, content, calls = parse([f"<think>\nHm.\n</think>\n\n{write(format, arguments)}"], format)
        assert (reasoning, content, [(name, json.loads(text)) for name, text in calls]) == (
            "Hm.",
            "",
            [("f", arguments)],
        )


@pytest.mark.parametrize("text", ['{"name": "Ada", "age": 3}', '{"answer": {"name": "f"}}', "Use {braces}."])
def test_llamas_other_json_is_content(text):
    assert parse([text], LLAMA) == ("", text, [])


def test_the_schema_says_whether_a_bare_value_is_a_string():
    text = (
        "<tool_call><function=f><parameter=s>\n42\n</parameter><parameter=v>\n42\n</parameter></function></tool_call>"
    )
    assert json.loads(parse([text], QWEN_XML)[2][0][1]) == {"s": "42", "v": 42}


@pytest.mark.parametrize(("end", "opened"), [("model\n", False), ("<|channel>thought\n", True), ("<channel|>", None)])
def test_gemmas_prompt_may_open_or_close_its_reasoning(end, opened):
    codec = SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda *_: end))
    assert getattr(formats.thinking("<|channel>", codec, []), "opened", None) == opened


def test_qwens_tags_around_another_body_are_no_format():
    assert formats.call_format("<tool_call>{{ name }}<arg_key>{{ key }}</arg_key>") is None
