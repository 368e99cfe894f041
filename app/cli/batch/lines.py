"""The lines of a batch's input and output, in OpenAI's format."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from loramux.app.common.errors import Problem

# Those that generate or score. No line can reach another, whatever the key allows.
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"),
    *("/generate", "/inference/v1/generate", "/encode", "/embed"),
    *("/classify", "/pooling", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
LONGEST = 64 << 20  # characters in a line: four times what a server takes by default
ID_PREFIX = "batch_req_"
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {…}}'

# These only choose the order of the work, so a field that is missing here costs speed and nothing else.
ADAPTER_FIELDS = "model", "adapter_id", "adapters", "lora_path"
PROMPT_FIELDS = (
    *("tools", "instructions", "system", "messages", "input", "inputs", "prompt", "text"),
    *("input_ids", "token_ids", "query", "queries", "text_1"),
)
CHUNK = 128  # bytes of a prompt: about two pages

CustomId = str | int


class InputLine(Struct):
    custom_id: CustomId
    url: str
    body: dict[str, Any]
    method: str = "POST"


class LineError(Struct):
    """OpenAI's BatchError."""

    code: str
    message: str
    line: int  # of the input, from 1
    param: None = None


class LineResponse(Struct):
    status_code: int
    request_id: str
    body: Raw


class OutputLine(Struct):
    id: str  # a hash of what was asked, by which a later run knows what has been answered
    custom_id: CustomId | None
    response: LineResponse | None
    error: LineError | None


class Job(NamedTuple):
    """A line that can be sent."""

    line: int
    id: str
    custom_id: CustomId
    url: str
    body: bytes


class BadLine(NamedTuple):
    """A line that cannot."""

    line: int
    custom_id: CustomId | None
    code: str
    message: str

    def result(self) -> OutputLine:
        return OutputLine(id_of(*self), self.custom_id, None, LineError(self.code, self.message, self.line))


def read_input(path: Path) -> Iterator[tuple[Job, bytes] | BadLine]:
    """Every line that is not blank. A job comes with its `place`."""
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
                if len(text.removesuffix("\n")) > LONGEST:
                    while text and not text.endswith("\n"):
                        text = file.readline(1 << 20)
                    yield BadLine(number, None, "line_too_long", f"The line has over {LONGEST:,} characters.")
                elif text := text.removeprefix("\ufeff").strip():  # files that were joined have a mark at each start
                    yield parse(number, text)
    except OSError as error:
        raise Problem("input_unreadable", f"Cannot read {path}: {error.strerror}.") from error


def parse(number: int, text: str) -> tuple[Job, bytes] | BadLine:
    try:
        fields = msgspec.json.decode(text.encode())
    except UnicodeError:
        return BadLine(number, None, "invalid_json_line", "The line is not UTF-8. Save the file in that encoding.")
    except (msgspec.DecodeError, RecursionError) as error:
        cause = str(error)
        if byte := re.search(r"\(byte (\d+)\)", cause):
            cause += f", at `{text.encode()[int(byte[1]) :][:16].decode(errors='replace')}`"
        return BadLine(number, None, "invalid_json_line", f"{cause}. Each line must be one whole JSON object.")
    try:
        given = msgspec.convert(fields, InputLine)
    except msgspec.ValidationError as error:
        named = fields.get("custom_id") if isinstance(fields, dict) else None
        message = f"{error}. A line looks like {EXAMPLE}."
        return BadLine(number, named if type(named) in (str, int) else None, "invalid_line", message)
    if given.method.upper() != "POST":
        return BadLine(number, given.custom_id, "invalid_method", '`method` must be "POST".')
    if given.url not in ROUTES:
        return BadLine(number, given.custom_id, "invalid_url", f"`url` must be one of {', '.join(ROUTES)}.")
    if given.body.get("stream"):
        return BadLine(number, given.custom_id, "invalid_line", "A batch has no streams. Remove `stream`.")
    body = msgspec.json.encode(given.body)  # so that spaces and escapes are no change to a request
    return Job(number, id_of(given.custom_id, given.url, Raw(body)), given.custom_id, given.url, body), place(given)


def id_of(*parts: object) -> str:
    return ID_PREFIX + hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


def place(given: InputLine) -> bytes:
    """A short key, in whose order the lines of one adapter are together, and among them those that start alike."""
    body, nested = given.body, given.body.get("parameters")  # LoRAX names the adapter there
    names = [body.get(field) for field in ADAPTER_FIELDS] + [isinstance(nested, dict) and nested.get("adapter_id")]
    adapter = msgspec.json.encode([name for name in names if name])
    prompt = msgspec.json.encode([body[field] for field in PROMPT_FIELDS if field in body])
    chunks = (prompt[start : start + CHUNK] for start in range(0, len(prompt) - CHUNK + 1, CHUNK))
    return b"".join(zlib.crc32(part).to_bytes(4) for part in (adapter, *chunks))
