"""Chat messages and tools as clients send them, and as chat templates expect them."""

import json
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from loramux.app.api.http.body import shorten
from loramux.app.api.http.errors import status_of
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, json_object, refuse_unsupported
from loramux.app.api.tool_parsers.formats import Tool
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.settings import Settings

TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


class Part(Struct, forbid_unknown_fields=True, kw_only=True):
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class TextPart(Part, tag="text"):
    text: str


class ImageURL(Struct, forbid_unknown_fields=True):
    url: str
    detail: Ignored = None


class ImagePart(Part, tag="image_url"):
    image_url: ImageURL | str


class CalledFunction(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str | dict[str, Any] | None = None
    parsed_arguments: Ignored = None  # clients send a reply back with what they added to it
    description: Ignored = None


class EarlierCall(Struct, forbid_unknown_fields=True):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
    index: Ignored = None


class Message(Struct, forbid_unknown_fields=True):
    role: str
    content: str | list[TextPart | ImagePart] | UnsetType | None = UNSET
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    annotations: Ignored = None
    parsed: Ignored = None
    refusal: Unsupported = None
    audio: Unsupported = None
    function_call: Unsupported = None


class FunctionTool(Struct, forbid_unknown_fields=True):
    function: Tool
    type: Literal["function"] = "function"


def _tool_schema() -> dict[str, Any]:
    _, parts = msgspec.json.schema_components([FunctionTool])
    schema: dict[str, Any] = parts["FunctionTool"]
    schema["properties"]["function"] = parts["Tool"]
    return schema


# A `FunctionTool`, kept as a dict because templates write its keys in the order in which they came.
SentTool = Annotated[dict[str, Any], Meta(extra_json_schema=_tool_schema())]
Messages = Annotated[list[Message], Meta(min_length=1)]


def template_messages(messages: list[Message], settings: Settings) -> list[dict[str, Any]]:
    return [template_message(message, f"messages[{n}]", settings) for n, message in enumerate(messages)]


def image_urls(messages: list[Message]) -> dict[str, str]:
    """In order, by their paths in the request."""
    return {
        f"messages[{n}].content[{k}]": part.image_url if isinstance(part.image_url, str) else part.image_url.url
        for n, message in enumerate(messages)
        if isinstance(message.content, list)
        for k, part in enumerate(message.content)
        if isinstance(part, ImagePart)
    }


def template_message(message: Message, path: str, settings: Settings) -> dict[str, Any]:
    """Templates test for keys, so those with no value are left out. `content` is a string, but for images."""
    refuse_unsupported(message, f"{path}.")
    content: Any = message.content
    if isinstance(content, list) and any(isinstance(part, ImagePart) for part in content):
        if message.role == "assistant":
            raise invalid(f"`{path}` is an assistant's, and has an image. Move it to a user's message.")
        content = [
            {"type": "text", "text": each.text} if isinstance(each, TextPart) else {"type": "image"} for each in content
        ]
    elif isinstance(content, list):
        content = "\n".join(part.text for part in content)
    elif content is UNSET and message.role != "assistant":
        raise invalid(f"`{path}` has no `content`. Only an assistant's message can go without.")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [template_call(call, path, settings) for call in message.tool_calls or []],
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or ""} | {key: value for key, value in optional.items() if value}


def template_call(call: EarlierCall, path: str, settings: Settings) -> dict[str, Any]:
    """`text` is the arguments as they were sent, for the templates that take them so. No template sees that key."""
    sent = call.function.arguments or {}
    try:
        arguments = json_object(sent, f"{path}.tool_calls[].function.arguments", settings)
    except Problem as problem:
        if status_of(problem) != 400:
            raise
        arguments = {"invalid_json": sent}  # a model can write anything, and `max_tokens` can cut it short
    text = sent if isinstance(sent, str) else json.dumps(sent, ensure_ascii=False)
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function, "text": text} | ({"id": call.id} if call.id else {})


def tools_by_name(tools: list[SentTool] | None) -> dict[str, Tool]:
    try:
        checked = msgspec.convert(tools or [], list[FunctionTool])
    except msgspec.ValidationError as error:
        cause = shorten(str(error)).replace("`$", "`$.tools")
        raise invalid(f"{cause}. GET /schema lists the fields.") from None
    named: dict[str, Tool] = {}
    for tool in (tool.function for tool in checked):
        if not TOOL_NAME.fullmatch(tool.name):
            raise invalid(f"{tool.name[:200]!r} is not a tool's name. Use up to 128 letters, digits and `_.:/-`.")
        if named.setdefault(tool.name, tool) is not tool:
            raise invalid(f"`tools` has two named {tool.name!r}. Give each its own name.")
    return named


def template_tools(tools: list[SentTool] | None) -> list[dict[str, Any]] | None:
    """As they were sent, less their null fields."""
    tools_by_name(tools)
    shown = []
    for tool in tools or []:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        shown.append(({} if "type" in tool else {"type": "function"}) | tool | {"function": function})
    return shown or None
