"""The requests of SGLang's /generate and /encode."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from loramux.app.api.http.body import decode_json
from loramux.app.api.protocols.shared.fields import (
    UNTIL_FULL,
    Ignored,
    Salt,
    Unsupported,
    batch,
    each,
    json_object,
    options_of,
    refuse_unsupported,
)
from loramux.app.api.protocols.shared.target import Target, User, target_of
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.settings import Settings

DEFAULT_TOKENS = 128
RequestId = Annotated[str, Meta(max_length=256)]  # every event repeats it


class SGLangSamplingParams(Struct, forbid_unknown_fields=True):
    max_new_tokens: fields.Count | msgspec.UnsetType | None = msgspec.UNSET  # null: until the context is full
    min_new_tokens: fields.Count | None = None
    temperature: fields.Temperature | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: fields.TopP | None = None
    min_p: fields.MinP | None = None
    repetition_penalty: fields.RepetitionPenalty | None = None
    presence_penalty: fields.Penalty | None = None
    frequency_penalty: fields.Penalty | None = None
    logit_bias: dict[int, fields.Bias] | None = None
    sampling_seed: int | None = None
    n: fields.Choices | None = None
    ignore_eos: bool | None = None
    stop: fields.Stop | list[fields.Stop] | None = None
    stop_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: str | None = None
    regex: str | None = None
    spaces_between_special_tokens: Ignored = None  # without effect on fast tokenizers, in SGLang too
    stream_interval: Ignored = None  # each event has all the text so far, however many there are
    ebnf: Unsupported = None
    structural_tag: Unsupported = None
    stop_regex: Unsupported = None


class SGLangInput(Struct, forbid_unknown_fields=True):
    TARGET_FIELDS: ClassVar = ("lora_path", "routing_key")

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    lora_path: str | list[str | None] | None = None
    rid: RequestId | list[RequestId] | None = None
    log_metrics: Ignored = None
    priority: fields.Priority | None = None  # the lower runs sooner, as on every route
    routing_key: User = None
    routed_dp_rank: Ignored = None
    data_parallel_rank: Ignored = None
    session_id: Ignored = None
    conversation_id: Ignored = None
    custom_labels: Ignored = None
    image_data: Unsupported = None
    video_data: Unsupported = None
    audio_data: Unsupported = None

    @property
    def batched(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))

    def target(self, base: str) -> Target:
        """Of a batch, the first adapter."""
        named = self.lora_path
        return target_of(next(filter(None, named), None) if isinstance(named, list) else named, self.routing_key)

    def prompts(self, settings: Settings) -> list[tuple[str | list[int], list[tuple[str, float]]]]:
        """Each with its adapters."""
        refuse_unsupported(self)
        if (self.text is None) == (self.input_ids is None):
            raise invalid("Give exactly one of `text` and `input_ids`.")
        given: Any = self.input_ids if self.text is None else self.text
        inputs = batch(given, "input_ids" if self.text is None else "text", settings)
        if isinstance(self.rid, list) and len(self.rid) != len(inputs):
            raise invalid(f"`rid` has {len(self.rid)} items for {len(inputs)} prompts. Send one for each.")
        names: list[str | None] = each(self.lora_path, len(inputs), "lora_path")
        return [(input, target_of(name)["adapters"]) for input, name in zip(inputs, names, strict=True)]

    def reply_ids(self, generation: Generation) -> list[str]:
        choices = generation.choices
        if isinstance(self.rid, list) and len(self.rid) == len(choices):
            return self.rid
        id = self.rid if isinstance(self.rid, str) else generation.id
        return [f"{id}_{choice.index}" for choice in choices] if self.batched or len(choices) > 1 else [id]


class SGLangBody(SGLangInput):
    sampling_params: SGLangSamplingParams | list[SGLangSamplingParams] | None = None
    extra_key: Salt | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: fields.Count | None = None
    return_text_in_logprobs: bool = False
    stream: bool = False
    token_ids_logprob: list[int | fields.NamedIds] | None = None  # for all prompts, or a list for each
    token_ids_logprob_rows: list[fields.NamedIds] | None = None
    return_sampling_mask: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: fields.RoutedStart | None = None
    sampling_logprobs_mode: Unsupported = "selected"
    return_flat_raw_sampling_mask: Unsupported = False
    return_hidden_states: Unsupported = False
    custom_logit_processor: Unsupported = None
    session_params: Unsupported = None


OWN_FIELDS = set(SGLangBody.__struct_fields__) - {"input_ids", "stream", "priority"}


def read_generate(content: bytes) -> SGLangBody:
    try:
        return decode_json(content, SGLangBody)
    except Problem as problem:
        if "unknown field" not in problem.detail:
            raise
        marker = min(OWN_FIELDS.intersection(decode_json(content, dict[str, Raw])))
        raise invalid(f"A body with `{marker}` is read as SGLang's. {problem}") from None


def translate(body: SGLangBody, settings: Settings) -> list[GenerationRequest]:
    prompts, user = body.prompts(settings), body.target(settings.served_model_name)["user"]
    given = sampling_params(body, len(prompts))
    rids: list[str | None] = each(body.rid, len(prompts), "rid")  # type: ignore[arg-type]
    distinct = {id(params): params for params in given}
    options = {key: translate_options(body, params, settings) for key, params in distinct.items()}
    requests = [
        GenerationRequest(
            input=input,
            adapters=adapters,
            user=user,
            id=rid,
            options=options[id(params)],
            default_new_tokens=UNTIL_FULL if params.max_new_tokens is None else DEFAULT_TOKENS,
            model_defaults=False,
            samples_by_default=True,
        )
        for (input, adapters), params, rid in zip(prompts, given, rids, strict=True)
    ]
    if body.return_logprob and (body.token_ids_logprob or body.token_ids_logprob_rows is not None):
        for request, ids in zip(requests, _named_ids(body, len(requests)), strict=True):
            rows = _named_rows(body, request.input, len(requests))
            request.options = replace(request.options, logprob_token_ids=ids, prompt_logprob_token_ids=rows)
    return requests


def _named_ids(body: SGLangBody, prompts: int) -> list[list[int]]:
    given: Any = body.token_ids_logprob or []
    if not any(isinstance(item, list) for item in given):
        given = [given]
    try:
        lists = msgspec.convert(given, list[fields.NamedIds])
    except msgspec.ValidationError as error:
        raise invalid(f"`token_ids_logprob` takes a list of ids, or one for each prompt: {error}.") from None
    return lists * prompts if len(lists) == 1 else each(lists, prompts, "token_ids_logprob")


def _named_rows(body: SGLangBody, input: object, prompts: int) -> list[list[int]] | None:
    if (rows := body.token_ids_logprob_rows) is None:
        return None
    start = -1 if body.logprob_start_len is None else body.logprob_start_len
    if prompts > 1 or not isinstance(input, list) or start < 0 or len(rows) != len(input) - start - 1:
        raise invalid(
            "`token_ids_logprob_rows` needs one prompt of `input_ids`, a `logprob_start_len`, and a row for each of "
            "the prompt's tokens after the one at that position."
        )
    return rows


def sampling_params(body: SGLangBody, count: int) -> list[SGLangSamplingParams]:
    return each(body.sampling_params or SGLangSamplingParams(), count, "sampling_params")


def translate_options(body: SGLangBody, params: SGLangSamplingParams, settings: Settings) -> Options:
    refuse_unsupported(params, "sampling_params.")
    schema = params.json_schema
    options = options_of(
        params,
        max_new_tokens=None if params.max_new_tokens is msgspec.UNSET else params.max_new_tokens,
        json_schema=json_object(schema, "sampling_params.json_schema", settings) if schema else None,
        regex=params.regex or None,
        seed=params.sampling_seed,
        cache_salt=body.extra_key,
        sampling_mask=body.return_sampling_mask,
        routed_experts=body.return_routed_experts,
        routed_experts_prompt_start=body.routed_experts_start_len,
        priority=body.priority,
    )
    if body.return_logprob:
        options.logprobs, options.top_logprobs = True, body.top_logprobs_num
        options.prompt_logprobs = body.logprob_start_len not in (None, -1)
    return options
