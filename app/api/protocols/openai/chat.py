"""The request of POST /v1/chat/completions."""

from typing import Any, Literal

from msgspec import Struct

from loramux.app.api.limits import check_echo
from loramux.app.api.protocols.openai.prediction import PredictedOutput
from loramux.app.api.protocols.openai.sampling import Sampled
from loramux.app.api.protocols.shared.conversation import (
    Message,
    Messages,
    SentTool,
    image_urls,
    template_messages,
    template_tools,
    tools_by_name,
)
from loramux.app.api.protocols.shared.fields import UNTIL_FULL, Ignored, Unsupported, own_id
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import Chat, GenerationRequest
from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.formats import Tool
from loramux.app.api.tool_parsers.turn import TurnSpec
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings


class FunctionName(Struct, forbid_unknown_fields=True):
    name: str


class NamedTool(Struct, forbid_unknown_fields=True):
    function: FunctionName
    type: Literal["function"] = "function"


class AllowedTools(Struct, forbid_unknown_fields=True):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


def thinking_switches(on: bool) -> dict[str, bool]:
    """The variables by which chat templates turn reasoning on or off. The second is DeepSeek's."""
    return {"enable_thinking": on, "thinking": on}


class Templated(Sampled, kw_only=True):
    """The fields that reach the chat template, beside the messages."""

    tools: list[SentTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: Unsupported = None
    documents: Unsupported = None

    def chat(self, messages: list[Message], settings: Settings) -> Chat:
        effort = self.reasoning_effort
        implied = {} if effort is None else {"reasoning_effort": effort, **thinking_switches(effort != "none")}
        return Chat(
            template_messages(messages, settings),
            template_tools(self.tools),
            implied | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            images=image_urls(messages),
            may_call=self.tool_choice != "none",
        )


class ChatBody(Templated, kw_only=True):
    messages: Messages
    max_completion_tokens: fields.Count | None = None
    logprobs: bool | None = None
    top_logprobs: fields.Count | None = None
    parallel_tool_calls: bool | None = None
    prediction: PredictedOutput | None = None

    # vLLM's and SGLang's
    echo: bool | None = None
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None
    thinking_token_budget: fields.Count | None = None

    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    stream_reasoning: Ignored = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Unsupported = "medium"
    audio: Unsupported = None
    moderation: Unsupported = None
    functions: Unsupported = None
    function_call: Unsupported = None
    web_search_options: None = None  # even an empty object asks for a search
    add_special_tokens: Unsupported = False
    truncate_prompt_tokens: Unsupported = None
    tool_prompt: Unsupported = None


def allowed_calls(body: ChatBody, tools: dict[str, Tool]) -> Calls | None:
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(choice, str):
        if choice == "required" and not tools:
            raise invalid("`tool_choice` is 'required', and there are no `tools`. Send at least one.")
        return Calls(tools, choice == "required", parallel) if tools and choice != "none" else None
    match choice:
        case ToolChoice(type="function", function=FunctionName(name), allowed_tools=None):
            names, required, parallel = [name], True, False
        case ToolChoice(type="allowed_tools", function=None, allowed_tools=AllowedTools(mode, [_, *_] as allowed)):
            names, required = [tool.function.name for tool in allowed], mode == "required"
        case _:
            raise invalid("`tool_choice` takes `function`, or one or more `allowed_tools`, as its `type` says.")
    if unknown := [name for name in names if name not in tools]:
        raise invalid(f"`tool_choice` names {unknown[0][:200]!r}, which is not in `tools`. Name one that is.")
    return Calls({name: tools[name] for name in names}, required, parallel, narrowed=len(set(names)) < len(tools))


def translate(body: ChatBody, settings: Settings) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("`top_logprobs` needs `logprobs`. Set that to true.")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = body.options(max_tokens, (body.top_logprobs or 0) if body.logprobs else None, settings)
    calls, chat = allowed_calls(body, tools_by_name(body.tools)), body.chat(body.messages, settings)
    if body.echo and chat.messages[-1]["role"] == "assistant":
        check_echo(chat.messages[-1]["content"], body.n, settings)
    return GenerationRequest(
        input=chat,
        **body.target(settings.served_model_name),
        id=own_id(body.request_id, body.rid),
        options=options,
        default_new_tokens=UNTIL_FULL,
        samples_by_default=True,
        turn=TurnSpec(calls, body.reasoning_effort, body.thinking_token_budget),
        prediction=body.prediction.text if body.prediction else None,
    )
