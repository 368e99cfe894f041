"""Files of prompts, as people save them."""

import json
import random

import pytest

from loramux.app.cli.verify.examples import read_examples, turns
from loramux.app.common.errors import Problem

TEXTS = ["Hello, wörld", 'a "quoted" word; and \u2028 more']
ASKED, ANSWERED = turns("Hi"), turns("Hi", "Hello")


@pytest.fixture
def read(tmp_path):
    def read(name, content, as_chats=False, limit=99):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [each.chat or each.text for each in read_examples(tmp_path / name, as_chats, limit)]

    return read


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n  \n".join(TEXTS)),
        ("a.jsonl", lines(*TEXTS) + "\n"),
        ("a.txt", lines({"id": 1, "prompt": TEXTS[0]}, {"body": {"text": TEXTS[1]}})),
        ("a.JSON", json.dumps([{"question": text} for text in TEXTS], indent=2)),
        ("a.jsonl", lines({"prompt": "Hello,", "completion": " wörld"}, {"input": TEXTS[1]})),
        ("a.csv", 'Prompt\nHello, wörld\n"a ""quoted"" word; and \u2028 more"\n'),
        ("a.csv", 'Our set\n\nid;prompt\n1;Hello, wörld\n;\n2;"a ""quoted"" word; and \u2028 more"\n'),
        ("a.csv", 'id, prompt\n1, "Hello, wörld"\n2, "a ""quoted"" word; and \u2028 more"\n'),
        ("a.tsv", f"text\tnote\n{TEXTS[0]}\tx\n{TEXTS[1]}"),
    ],
)
def test_every_form_encoding_and_line_end_reads_alike(read, name, text):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        for end in "\n", "\r\n", "\r":
            assert read(name, text.replace("\n", end).encode(encoding)) == TEXTS


def test_chats_are_read_from_requests_and_training_sets(read):
    tools = {"tools": [{"type": "function"}]}
    question, answer = ANSWERED["messages"]
    rows = [ASKED | tools | {"seed": 1}, [question], {"prompt": [question], "completion": [answer]}, {"body": ANSWERED}]
    assert read("a.jsonl", lines(*rows)) == read("a.json", json.dumps(rows)) == [ASKED | tools, ASKED, *[ANSWERED] * 2]
    assert read("a.jsonl", lines("Hi", {"prompt": "Hi", "completion": "Hello"}), as_chats=True) == [ASKED, ANSWERED]
    assert read("a.txt", "[INST] Hi\n{name}") == ["[INST] Hi", "{name}"]
    assert read("a.jsonl", '"one"\n{broken', limit=1) == ["one"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "has no prompts"),
        ("a.txt", "café au lait".encode("cp1252"), "not text in UTF-8"),
        ("a.txt", '{"prompt": "a"}\n\n{"prompt": "b}\n', "line 3 is not JSON"),
        ("a.jsonl", '"a"\n{"conversations": [{"from": "human", "value": "Hi"}]}', "line 2 has no prompt"),
        ("a.json", '["a", 3]', "item 2 has no prompt"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", lines([{"role": "user", "content": [{"type": "image_url"}]}]), "line 1 has an image"),
        ("a.csv", "id,answer\n1,x", "no column is named prompt"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(read, name, content, cause):
    with pytest.raises(Problem, match=cause):
        read(name, content)


def test_any_file_is_read_or_refused(read):
    rng = random.Random(0)
    pieces = [*'{}[]",:;\n\0', '"prompt"', "prompt", '"messages"', '"role"', '"content"', '"body"', "null", "1", "é"]
    for _ in range(300):
        try:
            assert all(
                read(rng.choice(["a.txt", "a.json", "a.csv"]), "".join(rng.choices(pieces, k=rng.randrange(12))))
            )
        except Problem as problem:
            assert problem.code == "invalid_request"
