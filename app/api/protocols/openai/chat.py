"""The request of POST /v1/chat/completions."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from msgspec import Struct

from loramux.app.api.protocols.conversation import (
    Message,
    Messages,
    SentTool,
    image_urls,
    template_messages,
    template_tools,
    tools_by_name,
)
from loramux.app.api.protocols.openai.sampling import Sampled
from loramux.app.api.protocols.response_format import Answer
from loramux.app.api.protocols.translation import UNTIL_FULL, Ignored, Unsupported, not_supported
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.limits import check_echo
from loramux.app.api.serving.request import Chat, GenerationRequest, Options, invalid
from loramux.app.api.tool_parsers import formats
from loramux.app.api.tool_parsers.formats import CallFormat, Thinking, Tool
from loramux.app.api.tool_parsers.gemma_grammar import GemmaGrammar
from loramux.app.api.tool_parsers.gemma_parser import GemmaParser
from loramux.app.api.tool_parsers.grammar import Calls, TurnGrammar
from loramux.app.api.tool_parsers.harmony import EFFORTS, HarmonyGrammar, HarmonyParser, open_header
from loramux.app.api.tool_parsers.parameters import Parameters, parameters_of
from loramux.app.api.tool_parsers.parser import TurnParser
from loramux.app.api.tool_parsers.xml_grammar import XMLGrammar
from loramux.app.api.tool_parsers.xml_parser import XMLParser
from loramux.app.common.settings import Settings
from loramux.app.tokenizer import harmony
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer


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
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")  # the second is DeepSeek's
        implied = {} if effort is None else {"reasoning_effort": effort, **switches}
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

    # vLLM's and SGLang's
    echo: bool | None = None
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None

    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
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


@dataclass
class Turn:
    """What the reply may hold. The last four fields depend on the adapter's version, so `settle` sets them."""

    settings: Settings
    chat: Chat
    options: Options
    answer: Answer
    calls: Calls | None
    narrowed: bool  # to fewer tools than the prompt shows
    effort: str | None
    thinking: Thinking | None = None
    format: CallFormat | None = None
    parameters: dict[str, Parameters] = field(default_factory=dict)  # by tool, if the format is XML
    header: str | None = None  # in harmony, what the prompt has of the reply's first

    @property
    def reasons(self) -> bool:
        return self.thinking is not None or self.header is not None

    @property
    def constrained(self) -> bool:
        calls = self.calls
        strict = calls and (calls.required or self.narrowed or any(tool.strict for tool in calls.tools.values()))
        return bool(self.answer or strict)

    def marks(self) -> tuple[str, ...]:
        if self.header is not None:
            return harmony.MARKS
        return formats.THINKING_MARKS + (formats.call_marks(self.format) if self.format else ())

    def parser(self, separate_reasoning: bool) -> TurnParser | None:
        """None if the whole turn is content."""
        tools, parallel = (self.calls.tools, self.calls.parallel) if self.calls else ({}, True)
        if self.header is not None:
            return HarmonyParser(self.header, tools, separate_reasoning)
        thinking = self.thinking if separate_reasoning else None
        if self.format and self.format.tags:
            return XMLParser(thinking, self.format, tools, parallel, self.parameters)
        parser = GemmaParser if self.format == formats.GEMMA else TurnParser
        return parser(thinking, self.format, tools, parallel) if thinking or tools else None

    def settle(self, tokenizer: ModelTokenizer, prompt_ids: list[int]) -> str | None:
        """Returns the grammar, if the turn needs one."""
        calls, template = self.calls, formats.template_of(tokenizer, self.chat)
        if harmony.is_harmony(template):
            if self.effort not in (None, *EFFORTS):
                raise not_supported(
                    f"This model always reasons. Set `reasoning_effort` to one of {', '.join(EFFORTS)}."
                )
            self.header = open_header(tokenizer, prompt_ids)
            grammar = HarmonyGrammar(tokenizer, self.settings)
            return grammar.turn(self.header, self.answer, calls) if self.constrained else None
        self.thinking = formats.thinking(template, tokenizer, prompt_ids)
        if self.effort not in (None, "none") and not self.thinking and "reasoning_effort" not in template:
            raise not_supported("This model's chat template has no reasoning for `reasoning_effort` to set. Remove it.")
        if calls:
            self.format = formats.call_format(template) or (formats.PLAIN if calls.required else None)
            if not self.format:
                raise not_supported(
                    "This model's chat template does not write tool calls in a format that the server reads, so "
                    "`tool_choice` cannot be 'auto'. Send 'required' or a function's name, or use a template that does "
                    "(--chat-template, or the adapter's own)."
                )
            if self.format.tags:
                self.parameters = parameters_of(calls.tools.values())
            if self.constrained and self.format.opener:  # the grammar would not hold a call that has no marks
                self.format = replace(self.format, unmarked=False)
        if not (self.thinking or calls):  # the whole turn is the answer
            self.options.json_schema, self.options.regex = self.answer.json_schema, self.answer.regex
            return None
        if not self.constrained:
            return None
        if self.format and self.format.tags:
            writer: TurnGrammar = XMLGrammar(tokenizer, self.settings, self.parameters)
        else:
            writer = (GemmaGrammar if self.format == formats.GEMMA else TurnGrammar)(tokenizer, self.settings)
        return writer.build(self.thinking, self.answer, calls, self.format)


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
    return Calls({name: tools[name] for name in names}, required, parallel)


def translate(body: ChatBody, settings: Settings) -> tuple[GenerationRequest, Turn]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("`top_logprobs` needs `logprobs`. Set that to true.")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = body.options(max_tokens, (body.top_logprobs or 0) if body.logprobs else None)
    tools = tools_by_name(body.tools)
    calls, answer = allowed_calls(body, tools), body.answer(settings)
    narrowed = calls is not None and len(calls.tools) < len(tools)
    chat = body.chat(body.messages, settings)
    turn = Turn(settings, chat, options, answer, calls, narrowed, body.reasoning_effort)
    if body.echo and chat.messages[-1]["role"] == "assistant":
        check_echo(chat.messages[-1]["content"], body.n, settings)
    request = GenerationRequest(
        input=chat,
        adapters=body.adapters(settings.served_model_name),
        options=options,
        default_new_tokens=UNTIL_FULL,
        samples_by_default=True,
        grammar=turn.settle,
        kept_tokens=turn.marks,
    )
    return request, turn
