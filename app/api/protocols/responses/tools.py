"""The tools of a request and the choice among them, and their forms in a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from loramux.app.api.protocols.bridge.body import function_tool
from loramux.app.api.protocols.openai.chat import AllowedTools, FunctionName, NamedTool, ToolChoice
from loramux.app.api.protocols.shared.conversation import SentTool
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.common.errors import not_supported


class OfferedFunction(Struct, tag="function", forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    output_schema: Ignored = None
    defer_loading: Unsupported = False


class Namespace(Struct, tag="namespace", forbid_unknown_fields=True):
    """The model knows each of its functions as NAMESPACE.NAME."""

    name: Annotated[str, Meta(max_length=128)]
    tools: list[OfferedFunction]
    description: str = ""


class WebSearch(Struct, tag="web_search"):
    """Not supported."""


OfferedTool = OfferedFunction | Namespace | WebSearch


class ChosenFunction(Struct, tag="function", forbid_unknown_fields=True, omit_defaults=True):
    name: str
    namespace: str | None = None


class ChosenFunctions(Struct, tag="allowed_tools", forbid_unknown_fields=True):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChosenFunction], Meta(min_length=1)]


Chosen = Literal["none", "auto", "required"] | ChosenFunction | ChosenFunctions


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def functions(tools: list[OfferedTool]) -> Iterator[tuple[Namespace | None, OfferedFunction]]:
    for n, tool in enumerate(tools):
        if isinstance(tool, WebSearch):
            raise not_supported(
                f"`tools[{n}]` is `web_search`, and this server runs no tools of its own. Remove it. "
                'In Codex, set `web_search = "disabled"`.'
            )
        for function in tool.tools if isinstance(tool, Namespace) else [tool]:
            refuse_unsupported(function, f"tools[{n}].")
            yield tool if isinstance(tool, Namespace) else None, function


def chat_tools(tools: list[OfferedTool]) -> list[SentTool]:
    """A namespace's description goes before that of its first function."""
    shown, previous = [], None
    for namespace, each in functions(tools):
        description = each.description
        if namespace and namespace is not previous and namespace.description:
            description = f"{namespace.name}: {namespace.description}\n\n{description or ''}".rstrip()
        name, previous = qualified(namespace.name if namespace else None, each.name), namespace
        shown.append(function_tool(name, description, each.parameters, each.strict))
    return shown


def chat_choice(chosen: Chosen | None) -> str | ToolChoice | None:
    if isinstance(chosen, ChosenFunction):
        return ToolChoice(function=FunctionName(qualified(chosen.namespace, chosen.name)))
    if isinstance(chosen, ChosenFunctions):
        allowed = [NamedTool(FunctionName(qualified(tool.namespace, tool.name))) for tool in chosen.tools]
        return ToolChoice("allowed_tools", allowed_tools=AllowedTools(chosen.mode, allowed))
    return chosen
