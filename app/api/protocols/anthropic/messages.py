"""The messages of a request with their content blocks, and the chat that they make."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from loramux.app.api.protocols.bridge.history import History, unsealed
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.common.errors import invalid

# Claude Code begins its system prompt with such a block. It varies, so no two conversations would share a prefix.
BILLING = "x-anthropic-billing-header:"


class SentBlock(Struct, forbid_unknown_fields=True, kw_only=True):
    cache_control: Ignored = None  # every prefix is cached


class SentText(SentBlock, tag="text"):
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None  # clients send a reply back with what they added to it


class Base64Source(Struct, tag="base64", forbid_unknown_fields=True):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class URLSource(Struct, tag="url", forbid_unknown_fields=True):
    url: str


class SentImage(SentBlock, tag="image"):
    source: Base64Source | URLSource
    transformations: Unsupported = None


class SentThinking(SentBlock, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinking(SentBlock, tag="redacted_thinking"):
    """Only Anthropic can read it, so it is left out."""

    data: str


class SentToolUse(SentBlock, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: Ignored = None
    toolset_name: Unsupported = None


class FoundTool(SentBlock, tag="tool_reference"):
    """The result of a client's own search for tools. It loads one that was deferred."""

    tool_name: str


class SentToolResult(SentBlock, tag="tool_result"):
    tool_use_id: str
    content: str | list[SentText | SentImage | FoundTool] | None = None
    is_error: bool | None = None
    status: Unsupported = "completed"
    toolset_name: Unsupported = None


class ToolReference(Struct, tag="tool_reference", forbid_unknown_fields=True):
    name: str


class ToolAddition(SentBlock, tag="tool_addition"):
    tool: ToolReference


class ToolRemoval(SentBlock, tag="tool_removal"):
    tool: ToolReference


AnyBlock = (
    SentText | SentImage | SentThinking | RedactedThinking | SentToolUse | SentToolResult | ToolAddition | ToolRemoval
)
OWNERS = {SentThinking: "assistant", SentToolUse: "assistant", SentToolResult: "user"}


class SentMessage(Struct, forbid_unknown_fields=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Unsupported = None


def blocks_of(content: str | Sequence[SentBlock] | None) -> Sequence[SentBlock]:
    return [SentText(content)] if isinstance(content, str) else content or []


def history_of(system: str | list[SentText] | None, messages: list[SentMessage]) -> History:
    history = History()
    for block in blocks_of(system):
        if isinstance(block, SentText) and block.text and not block.text.startswith(BILLING):
            history.begin("system")
            history.add_text(block.text)
    last_user = max((n for n, message in enumerate(messages) if message.role == "user"), default=0)
    for n, message in enumerate(messages):
        refuse_unsupported(message, f"messages[{n}].")
        if not (message.clear_at == "next_user_message" and n < last_user):
            add_message(history, message, f"messages[{n}].content")
    return history


def add_message(history: History, message: SentMessage, path: str) -> None:
    """Results come first, as they must follow their calls."""
    blocks = sorted(enumerate(blocks_of(message.content)), key=lambda pair: not isinstance(pair[1], SentToolResult))
    if not blocks and message.role != "system":
        history.begin(message.role)
    for n, block in blocks:
        if (owner := OWNERS.get(type(block), message.role)) != message.role:
            raise invalid(f"`{path}[{n}]` belongs in a message whose `role` is {owner!r}. Move it there.")
        if isinstance(block, SentText | SentImage):
            history.begin(message.role)
        add_block(history, block, f"{path}[{n}]")


def add_block(history: History, block: SentBlock, path: str) -> None:
    refuse_unsupported(block, f"{path}.")
    match block:
        case SentText():
            history.add_text(block.text)
        case SentImage():
            history.add_image(block.source.url, path)
        case FoundTool():
            history.add_text(f"The tool {block.tool_name} is now available.")
        case SentThinking():
            history.add_reasoning(block.thinking or unsealed(block.signature, f"{path}.signature"))
        case SentToolUse():
            history.add_call(block.id, block.name, block.input)
        case SentToolResult():
            history.begin_result(block.tool_use_id)
            history.add_text("Error:" if block.is_error else "")  # no chat template has a place for the flag
            for n, inner in enumerate(blocks_of(block.content)):
                add_block(history, inner, f"{path}.content[{n}]")


def tool_changes(messages: list[SentMessage]) -> Iterator[tuple[str, bool]]:
    """In order, each tool that the conversation loads or withdraws, and whether it is then offered."""
    for block in (block for message in messages for block in blocks_of(message.content)):
        if isinstance(block, ToolAddition | ToolRemoval):
            yield block.tool.name, isinstance(block, ToolAddition)
        elif isinstance(block, SentToolResult):
            yield from ((each.tool_name, True) for each in blocks_of(block.content) if isinstance(each, FoundTool))
