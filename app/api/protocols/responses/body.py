"""The request of POST /v1/responses."""

from typing import Any

from msgspec import Struct

from loramux.app.api.protocols.bridge.body import BridgedBody
from loramux.app.api.protocols.responses.items import InputItem, history_of, needs_storage
from loramux.app.api.protocols.responses.tools import Chosen, OfferedTool, chat_choice, chat_tools
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.api.protocols.shared.response_format import ResponseFormat
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.settings import Settings

STORED = "previous_response_id", "conversation", "prompt", "background"


class AnyText(Struct, tag="text", forbid_unknown_fields=True):
    pass


class AnyObject(Struct, tag="json_object", forbid_unknown_fields=True):
    pass


class SchemaText(Struct, tag="json_schema", forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str = "output"
    description: str | None = None
    strict: bool | None = None  # it always is


class TextConfig(Struct, forbid_unknown_fields=True):
    format: AnyText | AnyObject | SchemaText | None = None
    verbosity: Unsupported = "medium"

    def response_format(self) -> ResponseFormat | None:
        if isinstance(self.format, SchemaText):
            return ResponseFormat("json_schema", schema=self.format.schema)
        return ResponseFormat("json_object") if isinstance(self.format, AnyObject) else None


class ReasoningConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    summary: Ignored = None  # the reply has the reasoning itself
    generate_summary: Ignored = None
    context: Unsupported = "auto"  # the chat template decides which turns keep their reasoning
    mode: Unsupported = "standard"


class ResponsesBody(BridgedBody, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: Chosen | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    include: list[str] | None = None  # only logprobs need asking for
    top_logprobs: fields.Count | None = None
    metadata: dict[str, str] | None = None  # the reply repeats it
    stop: fields.Stop | list[fields.Stop] | None = None  # vLLM's and SGLang's

    store: Ignored = None
    stream_options: Ignored = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    max_tool_calls: Ignored = None  # it counts only the calls of OpenAI's own tools
    client_metadata: Ignored = None  # Codex's
    previous_response_id: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    background: Unsupported = False
    truncation: Unsupported = "disabled"
    context_management: Unsupported = None
    moderation: Unsupported = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or [])


def translate(body: ResponsesBody, settings: Settings) -> GenerationRequest:
    for name in STORED:
        if getattr(body, name):
            raise needs_storage(f"`{name}`")
    reasoning, text = body.reasoning or ReasoningConfig(), body.text or TextConfig()
    refuse_unsupported(reasoning, "reasoning.")
    refuse_unsupported(text, "text.")
    return body.as_chat(
        history_of(body.instructions, [] if body.input is None else body.input),
        settings,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        tools=chat_tools(body.tools or []),
        tool_choice=chat_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=reasoning.effort,
        response_format=text.response_format(),
        logprobs=body.wants_logprobs,
        top_logprobs=body.top_logprobs,
    )
