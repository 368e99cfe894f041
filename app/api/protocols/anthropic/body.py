"""The requests of POST /v1/messages and /v1/messages/count_tokens."""

import json
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from loramux.app.api.protocols.anthropic.messages import SentMessage, SentText, history_of, tool_changes
from loramux.app.api.protocols.bridge.body import BridgedBody, function_tool
from loramux.app.api.protocols.openai.chat import FunctionName, ToolChoice, thinking_switches
from loramux.app.api.protocols.shared.conversation import SentTool
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.api.protocols.shared.response_format import ResponseFormat
from loramux.app.api.protocols.shared.target import Target
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.settings import Settings


class ClientTool(Struct, forbid_unknown_fields=True):
    name: str
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None  # the others are Anthropic's own, with schemas that only its models know
    description: str | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    cache_control: Ignored = None

    def as_function(self) -> SentTool:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or []]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolUseChoice(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise invalid("`tool_choice` takes a `name` if its `type` is 'tool', and only then.")
        if self.name is not None:
            return ToolChoice(function=FunctionName(self.name))
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None
    budget_tokens: fields.Count | None = None


class OutputSchema(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputSchema | None = None
    task_budget: Unsupported = None


class ContextManagement(Struct, forbid_unknown_fields=True):
    edits: list[dict[str, Any]] = []

    def refuse_edits(self) -> None:
        """Claude Code sends one that clears nothing."""
        for edit in self.edits:
            keeps_all = edit.get("keep") in ("all", {"type": "all"})
            if not (keeps_all and str(edit.get("type")).startswith("clear_thinking")):
                raise not_supported("`context_management` is not supported. Remove it, and send fewer `messages`.")


class Metadata(Struct):
    user_id: str | None = None


class CountBody(BridgedBody, kw_only=True):
    TARGET_FIELDS: ClassVar = (*BridgedBody.TARGET_FIELDS, "metadata")

    messages: Annotated[list[SentMessage], Meta(min_length=1)]
    system: str | list[SentText] | None = None
    max_tokens: fields.Count | None = None
    stop_sequences: list[fields.Stop] | None = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputSchema | None = None  # the earlier place of `output_config.format`
    context_management: ContextManagement | None = None
    metadata: Metadata | None = None

    cache_control: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    inference_geo: Ignored = None
    diagnostics: Ignored = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    compaction: Unsupported = None
    fallbacks: Unsupported = None
    resumption: Unsupported = None
    thread: Unsupported = None

    def target(self, base: str) -> Target:
        target = super().target(base)
        if self.metadata and self.metadata.user_id is not None:
            target["user"] = self.metadata.user_id
        return target


class MessagesBody(CountBody, kw_only=True):
    max_tokens: fields.Count


def translate(body: CountBody, settings: Settings) -> GenerationRequest:
    config, choice = body.output_config or OutputConfig(), body.tool_choice or ToolUseChoice("auto")
    refuse_unsupported(config, "output_config.")
    (body.context_management or ContextManagement()).refuse_edits()
    if config.format and body.output_format:
        raise invalid("Give `output_config.format` or `output_format`, not both.")
    format, history = config.format or body.output_format, history_of(body.system, body.messages)
    prefilled = history.end_with_prefill()
    if prefilled and (format or choice.type in ("any", "tool")):
        raise invalid(
            "`messages` ends with an assistant's, which the reply continues, so it cannot also be held to "
            f"{'`output_config.format`' if format else '`tool_choice`'}. Remove one of them."
        )
    effort, variables = reasoning_of(body.thinking, config)
    request = body.as_chat(
        history,
        settings,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=offered_tools(body),
        tool_choice=choice.as_chat(),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        thinking_token_budget=body.thinking.budget_tokens if body.thinking else None,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
        response_format=ResponseFormat("json_schema", schema=format.schema) if format else None,
        continue_final_message=prefilled,
    )
    request.ends_with_context = True
    return request


def offered_tools(body: CountBody) -> list[SentTool]:
    """A deferred tool is not in the prompt until the conversation loads it, or `tool_choice` names it."""
    offered = dict(tool_changes(body.messages))
    if body.tool_choice and body.tool_choice.name:
        offered.setdefault(body.tool_choice.name, True)
    return [tool.as_function() for tool in body.tools or [] if offered.get(tool.name, not tool.defer_loading)]


def reasoning_of(thinking: ThinkingConfig | None, config: OutputConfig) -> tuple[str | None, dict[str, Any]]:
    """Chat's `reasoning_effort`, which a model must obey or refuse, and variables that its template is free to read."""
    kind, effort = thinking.type if thinking else None, "high" if config.effort in ("xhigh", "max") else config.effort
    if kind == "disabled":
        return "none", {}
    if kind == "enabled":
        return effort or "medium", {}
    return None, (thinking_switches(True) if kind else {}) | ({"reasoning_effort": effort} if effort else {})
