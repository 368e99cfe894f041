"""The internal request, as plain data. Every protocol is translated to it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.truncation import Truncation
from loramux.app.api.tool_parsers.turn import TurnSpec
from loramux.app.common.priority import Priority as Priority
from loramux.app.tokenizer.generation_config import GenerationDefaults
from loramux.app.tokenizer.model_tokenizer import Chat as Chat
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

DEFAULT_NEW_TOKENS = 256

# Protocols declare their fields with these, so that an error names the field as the caller spelt it.
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Choices = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=1000)]
TopP = Annotated[float, Meta(gt=0, le=1)]
MinP = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Seed = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]  # matching costs its length for each character
AllowedIds = Annotated[list[int], Meta(min_length=1)]
BadWords = Annotated[list[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=1024)]
NamedIds = Annotated[list[int], Meta(max_length=1024)]  # to be scored at one position
RoutedStart = Annotated[int, Meta(ge=-1)]  # a position. -1 is that of the prompt's last token


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    """How to generate. None is the model's default.

    A sampler option enters here, and `sampling.resolve_sampling` passes it on to the engine. POST /generate then takes
    it, and so does each other protocol's body that declares a field of the same name.
    """

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    temperature: Temperature | None = None
    top_k: Count | None = None
    top_p: TopP | None = None
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Bias] | None = None
    allowed_token_ids: AllowedIds | None = None
    bad_words: BadWords | None = None
    seed: Seed | None = None
    n: Choices | None = None
    ignore_eos: bool | None = None
    stop: Stop | list[Stop] | None = None
    stop_token_ids: list[int] | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    skip_special_tokens: bool | None = None
    logprobs: bool | None = None
    prompt_logprobs: bool | None = None
    top_logprobs: Count | None = None
    logprob_token_ids: NamedIds | None = None
    prompt_logprob_token_ids: list[NamedIds] | None = None  # for each of the prompt's last tokens
    sampling_mask: bool | None = None
    routed_experts: bool | None = None
    routed_experts_prompt_start: RoutedStart | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    priority: Priority | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class GenerationRequest(Struct, kw_only=True):
    """One prompt, with the adapters that it runs on and how to generate from it, embed it or score it."""

    input: str | list[int] | Chat
    adapters: list[tuple[str, float]]  # ID or ID@VERSION, and weight. None of them is the base model
    user: str | None = None  # the caller's name for its end user
    id: str | None = None  # the caller's name for the request, by which it may abort it
    options: Options
    default_new_tokens: int = DEFAULT_NEW_TOKENS  # if neither the caller nor the model says; cut to fit the context
    ends_with_context: bool = False  # a `max_new_tokens` that does not fit is cut too, and not refused
    add_special_tokens: bool = True  # to a text; a chat's template writes its own
    model_defaults: bool = True  # the model's sampling defaults fill in the options. Its constraints always hold
    samples_by_default: bool = False  # even if the model does not say `do_sample`
    truncation: Truncation | None = None  # of a text or of ids
    turn: TurnSpec | None = None  # for a chat whose reply is to be split into reasoning, text and tool calls
    prediction: str | None = None  # what the caller expects of the reply, for --speculate to draft from
    pooling: PoolingParams | None = None  # asks for an embedding or scores in place of tokens

    @property
    def sequences(self) -> int:
        return self.options.n or 1

    def defaults(self, tokenizer: ModelTokenizer) -> GenerationDefaults:
        return tokenizer.defaults if self.model_defaults else GenerationDefaults()
