"""The Response object, which is a whole reply and also the first and last events of a stream."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.protocols.native import AdapterVersion
from loramux.app.api.protocols.openai.chat_writer import TokenLogprob
from loramux.app.api.protocols.responses.body import TextConfig
from loramux.app.api.protocols.responses.tools import Chosen, OfferedTool

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: list[None] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputItem(Struct):
    id: str
    status: ItemStatus


class MessageItem(OutputItem, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(OutputItem, tag="reasoning"):
    content: list[ReasoningText]
    encrypted_content: str | UnsetType = UNSET
    summary: list[None] = []


class CallItem(OutputItem, tag="function_call"):
    call_id: str
    arguments: str
    name: str
    namespace: str | UnsetType = UNSET


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseFailure(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: ItemStatus | Literal["failed"] = "in_progress"
    model: str
    adapter: AdapterVersion | None
    output: list[MessageItem | ReasoningItem | CallItem] = []
    usage: ResponseUsage | None = None
    error: ResponseFailure | None = None
    incomplete_details: IncompleteDetails | None = None

    # What was asked for
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[OfferedTool]
    tool_choice: Chosen
    parallel_tool_calls: bool
    reasoning: dict[str, str | None]
    text: TextConfig
    metadata: dict[str, str]
    store: bool = False
    background: bool = False
    previous_response_id: None = None
    truncation: Literal["disabled"] = "disabled"


class InputTokens(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"
