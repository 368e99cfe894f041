"""The prompts that are compared: a few that are built in, or those of a user's file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from loramux.app.common.errors import Problem, invalid

MAX_FILE = 1 << 30
MAX_TITLE = 20  # lines up to a table's header
CHAT_FIELDS = "messages", "conversations", "conversation"
TEXT_FIELDS = "prompt", "text", "question", "instruction", "input"
TEMPLATE_FIELDS = "tools", "chat_template_kwargs"
SHAPES = 'Each is a string, {"prompt": "…"} or {"messages": [{"role": "user", "content": "…"}]}.'
LOOKS_LIKE_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"])')
NEXT_VALUE = re.compile(r"[^\s,]")
Row = tuple[str, Any]  # where it is in the file, and its value


@dataclass(frozen=True)
class Example:
    """A text or a chat."""

    place: str  # for messages, as in "line 3"
    text: str = ""
    chat: dict[str, Any] | None = None  # `messages`, and any of TEMPLATE_FIELDS

    @property
    def is_answered(self) -> bool:
        """Whether the chat ends with the assistant's turn, as one of a training set does."""
        return bool(self.chat and self.chat["messages"][-1]["role"] == "assistant")


def turns(*texts: str) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


TEXTS = (
    "The lighthouse keeper wrote in her log that the storm had passed at dawn, and that the supply boat was",
    'def median(values):\n    """The middle one of a list."""\n    ordered = sorted(values)\n',
    "Invoice 4471, dated 12 March: 3 chairs at $149.50, 1 desk at $620.00. Total due within 30 days:",
    "Die Brücke über den Fluss wurde 1874 gebaut. 東京の春は桜が美しい。",
)
CHATS = (
    turns("Why is the sky blue? Answer in two sentences."),
    turns("My order arrived damaged, and I would like a refund. What should I do?"),
    turns("Write a SQL query that counts the users of each country."),
    turns("What is 17 times 6?", "17 times 6 is 102.", "And half of that?"),
)


def built_in(has_template: bool) -> list[Example]:
    examples = [Example(f"built-in text {n}", text) for n, text in enumerate(TEXTS, 1)]
    return examples + [Example(f"built-in chat {n}", chat=chat) for n, chat in enumerate(CHATS, 1) if has_template]


def read_examples(path: Path, as_chats: bool, limit: int) -> list[Example]:
    """The first `limit` of a file. With `as_chats`, each text is a user's message."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = table_rows(text)
    elif suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match(text):
        rows = json_rows(text)
    else:
        rows = ((f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    try:
        examples = [example_of(place, value, as_chats) for place, value in islice(rows, limit)]
    except Problem as problem:
        raise invalid(f"{path}: {problem.detail}") from None
    if not examples:
        raise invalid(f"{path} has no prompts. Put one on each line.")
    return examples


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE + 1)
        if len(data) > MAX_FILE:
            raise invalid(f"{path} is larger than {MAX_FILE >> 30} GiB. A few dozen of its prompts are enough.")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()  # it reads all line ends alike
    except OSError as error:
        raise invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise invalid(f"{path} is not text in UTF-8. Save it as text, JSON Lines or CSV, in that encoding.") from None


def table_rows(text: str) -> Iterator[Row]:
    """The column that is named for prompts. A title may come before the header."""
    csv.field_size_limit(MAX_FILE)
    for delimiter in ",;\t":
        lines = io.StringIO(text)
        for skipped, header in enumerate(csv.reader(islice(lines, MAX_TITLE), delimiter=delimiter), 1):
            names = [name.strip(' "').lower() for name in header]
            column = next((names.index(name) for name in TEXT_FIELDS if name in names), None)
            if column is not None:
                alone = len(names) == 1  # then a comma that is not quoted is part of the prompt
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not alone)
                cells = (",".join(row if alone else row[column : column + 1]) for row in reader)
                yield from ((f"line {skipped + reader.line_num}", cell) for cell in cells if cell.strip())
                return
    raise invalid(f"no column is named {' or '.join(TEXT_FIELDS)}. Give the prompts' column one of those names.")


def json_rows(text: str) -> Iterator[Row]:
    """JSON Lines, or an array. A value may take several lines."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while found := NEXT_VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise invalid(f"line {error.lineno} is not JSON: {error.msg}, at column {error.colno}.") from None
        except (ValueError, RecursionError):
            raise invalid(f"line {line} has a number that is too long, or is nested too deeply.") from None
        if isinstance(value, list) and not is_chat(value):
            yield from ((f"item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "role" in each for each in value)


def example_of(place: str, value: Any, as_chats: bool) -> Example:
    """A row may be a request, one of OpenAI's batch format, or a trainer's, with a `completion` after its prompt."""
    fields = value if isinstance(value, dict) else {"prompt": value}
    fields = fields["body"] if isinstance(fields.get("body"), dict) else fields
    prompt = next((fields[name] for name in (*CHAT_FIELDS, *TEXT_FIELDS) if fields.get(name)), None)
    completion: Any = fields.get("completion") or ""
    if isinstance(prompt, str) and isinstance(completion, str):
        if not as_chats:
            return Example(place, prompt + completion)
        return Example(place, chat=turns(*filter(None, (prompt, completion))))
    if not (isinstance(prompt, list) and is_chat(prompt)):
        raise invalid(f"{place} has no prompt. {SHAPES}")
    messages = prompt + completion if is_chat(completion) else prompt
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise invalid(f"{place} has an image or another part that is not text. Only text is compared, so leave it out.")
    given = {name: fields[name] for name in TEMPLATE_FIELDS if fields.get(name)}
    return Example(place, chat={"messages": messages} | given)
