"""What a request carries: an id in its path, or a JSON body, which is bounded and decoded strictly."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
import numpy as np
from litestar import Request

from loramux.app.api.serving.context import current_context
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.settings import Settings
from loramux.base_model.utf8 import decode_utf8

T = TypeVar("T")
AnyRequest = Request[Any, Any, Any]

MAX_CONTAINERS = 100_000  # arrays and objects in a request. Decoded, each takes 20 times its bytes or more
CHOOSES_ADAPTER = re.compile(rb"(?:^|&)(?:adapter|lora|model)", re.IGNORECASE)  # proxies add queries of other names
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def path_after(request: AnyRequest, mark: str) -> str:
    """As it was sent: the router would make a//b into a/b, which is another adapter's id."""
    path = request.scope["raw_path"].partition(b"?")[0].decode("latin-1")
    return unquote(path).partition(mark)[2]


async def read_json(request: AnyRequest, type: type[T], settings: Settings) -> T:
    return decode_json(await read_body(request, settings), type)


async def read_body(request: AnyRequest, settings: Settings) -> bytes:
    """Return a body that is within the limits of size and shape."""
    if CHOOSES_ADAPTER.search(request.scope["query_string"]):
        raise invalid("The URL's query is not read. Name the adapter in the JSON body.")
    limit = settings.max_body_bytes
    size, chunks, context = 0, [], current_context.get()
    declared = int(request.headers.get("content-length", 0))
    async with client_timeout(settings, "The body"):
        while max(size, declared) <= limit:
            message = await request.receive()
            if message["type"] != "http.request":
                raise Problem("client_gone", "The connection closed before the body ended.")
            context.check_key()
            size += len(message["body"])
            if size <= limit:
                context.hold(len(message["body"]))
                chunks.append(message["body"])
            if not message["more_body"]:
                break
    if max(size, declared) > limit:
        raise Problem(
            "body_too_large", f"The body is larger than {limit:,} bytes. Send less, or raise --max-body-bytes."
        )
    try:
        body = decode_utf8(b"".join(chunks)).encode()
    except UnicodeDecodeError:
        raise Problem("malformed_json", "The body is not UTF-8. Send JSON in that encoding.") from None
    if count_openers(body) > settings.max_json_depth:
        await asyncio.to_thread(check_shape, body, "The JSON", settings)
    return body


@asynccontextmanager
async def client_timeout(settings: Settings, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(settings.client_timeout):
            yield
    except TimeoutError:
        detail = f"{what} did not arrive within {settings.client_timeout:g} s (--client-timeout). Send it again."
        raise Problem("client_timeout", detail) from None


def check_shape(json: bytes, what: str, settings: Settings) -> None:
    """For the body, and for each of its strings that is decoded in turn."""
    deepest, openers = settings.max_json_depth, count_openers(json)
    depth, containers = json_shape(json) if openers > deepest else (openers, openers)
    if depth > deepest:
        raise Problem("json_too_deep", f"{what} nests more than {deepest} deep. Flatten it, or raise --max-json-depth.")
    context = current_context.get()
    context.containers += containers
    if context.containers > MAX_CONTAINERS:
        raise Problem("body_too_large", f"The body has more than {MAX_CONTAINERS:,} arrays and objects. Send fewer.")


def count_openers(json: bytes) -> int:
    return json.count(b"[") + json.count(b"{")


def json_shape(json: bytes) -> tuple[int, int]:
    """Its depth, and the number of its arrays and objects."""
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    changes = DEPTH_CHANGE[marks[~in_string]]
    return int(changes.cumsum(dtype=np.int32).max(initial=0)), int(np.count_nonzero(changes > 0))


def decode_json(body: bytes, type: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=type)
    except msgspec.ValidationError as error:
        raise invalid(f"{shorten(str(error))}. GET /schema lists the fields.") from None
    except msgspec.DecodeError as error:
        raise Problem("malformed_json", describe_malformed(body, str(error))) from None


def describe_malformed(body: bytes, reason: str) -> str:
    if not body.strip():
        return "The body is empty. Send a JSON object."
    position = re.search(r"\(byte (\d+)\)", reason)
    if not position:
        return f"The body is not valid JSON: {reason}."
    at = int(position[1])
    near = body[max(0, at - 32) : at + 12].decode(errors="replace")
    if body.startswith((b"NaN", b"Infinity", b"-Infinity"), at):
        return f"JSON has no NaN or Infinity, found near `{near}`. Send a finite number."
    return f"{reason}, near `{near}`."


def shorten(message: str) -> str:
    """Messages quote the caller's own field names, which can be of any length."""
    return message if len(message) <= 300 else f"{message[:200]}…{message[-100:]}"
