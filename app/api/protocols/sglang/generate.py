"""SGLang's /generate."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict

from loramux.app.api.http.body import decode_json
from loramux.app.api.http.errors import status_of
from loramux.app.api.http.reply import DONE
from loramux.app.api.protocols.shared_json import SharedJson
from loramux.app.api.protocols.translation import (
    UNTIL_FULL,
    Ignored,
    Salt,
    Unsupported,
    batch,
    each,
    encode,
    json_object,
    refuse_unsupported,
    stop_text,
)
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import GenerationRequest, Options, invalid
from loramux.app.common.errors import Problem
from loramux.app.common.messages import Logprob
from loramux.app.common.settings import Settings

DEFAULT_TOKENS = 128
RequestId = Annotated[str, Meta(max_length=256)]  # every event repeats it


class SamplingParams(Struct, forbid_unknown_fields=True):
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
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    lora_path: str | list[str | None] | None = None
    rid: RequestId | list[RequestId] | None = None
    log_metrics: Ignored = None
    priority: Ignored = None
    routing_key: Ignored = None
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
        return [(input, [] if name is None else [(name, 1.0)]) for input, name in zip(inputs, names, strict=True)]

    def reply_ids(self, generation: Generation) -> list[str]:
        choices = generation.choices
        if isinstance(self.rid, list) and len(self.rid) == len(choices):
            return self.rid
        id = self.rid if isinstance(self.rid, str) else generation.id
        return [f"{id}_{choice.index}" for choice in choices] if self.batched or len(choices) > 1 else [id]


class SGLangBody(SGLangInput):
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    extra_key: Salt | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: fields.Count | None = None
    return_text_in_logprobs: bool = False
    stream: bool = False
    token_ids_logprob: Unsupported = None
    return_hidden_states: Unsupported = False
    return_routed_experts: Unsupported = False
    custom_logit_processor: Unsupported = None
    session_params: Unsupported = None


OWN_FIELDS = set(SGLangBody.__struct_fields__) - {"input_ids", "stream"}
SAME_NAMES = set(SamplingParams.__struct_fields__).intersection(Options.__struct_fields__)


class Stopped(Struct, tag="stop"):
    matched: str | int | None


class Length(Struct, tag="length"):
    length: int


class MetaInfo(Struct, omit_defaults=True, gc=False):
    id: str
    finish_reason: Stopped | Length | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    input_token_logprobs: Raw | None = None
    output_token_logprobs: Raw | None = None
    input_top_logprobs: Raw | None = None
    output_top_logprobs: Raw | None = None


class SGLangReply(Struct, kw_only=True):
    """A whole reply, or one event of a stream."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | msgspec.UnsetType = msgspec.UNSET


def read_generate(content: bytes) -> SGLangBody:
    try:
        return decode_json(content, SGLangBody)
    except Problem as problem:
        if "unknown field" not in problem.detail:
            raise
        marker = min(OWN_FIELDS.intersection(decode_json(content, dict[str, Raw])))
        raise invalid(f"A body with `{marker}` is read as SGLang's. {problem}") from None


def translate(body: SGLangBody, settings: Settings) -> list[GenerationRequest]:
    prompts = body.prompts(settings)
    given = sampling_params(body, len(prompts))
    distinct = {id(params): params for params in given}
    options = {key: translate_options(body, params, settings) for key, params in distinct.items()}
    return [
        GenerationRequest(
            input=input,
            adapters=adapters,
            options=options[id(params)],
            default_new_tokens=UNTIL_FULL if params.max_new_tokens is None else DEFAULT_TOKENS,
            model_defaults=False,
            samples_by_default=True,
        )
        for (input, adapters), params in zip(prompts, given, strict=True)
    ]


def sampling_params(body: SGLangBody, count: int) -> list[SamplingParams]:
    return each(body.sampling_params or SamplingParams(), count, "sampling_params")


def translate_options(body: SGLangBody, params: SamplingParams, settings: Settings) -> Options:
    refuse_unsupported(params, "sampling_params.")
    given: dict[str, Any] = {
        name: value
        for name, value in asdict(params).items()
        if name in SAME_NAMES and value not in (None, "", msgspec.UNSET)
    }
    if params.json_schema:
        given["json_schema"] = json_object(params.json_schema, "sampling_params.json_schema", settings)
    options = Options(seed=params.sampling_seed, cache_salt=body.extra_key, **given)
    if body.return_logprob:
        options.logprobs, options.top_logprobs = True, body.top_logprobs_num
        options.prompt_logprobs = body.logprob_start_len not in (None, -1)
    return options


class Transcript:
    """A choice so far, as an SGLangReply. Each event repeats all of it, so each part is encoded only once."""

    def __init__(self, choice: Choice, id: str, body: SGLangBody, keeps_stop: bool, shared: SharedJson) -> None:
        self._choice = choice
        self._shared = shared
        self._body = body
        self._keeps_stop = keeps_stop
        self._meta = MetaInfo(id, None, len(choice.prompt.input_ids), 0, 0)
        self._pieces = 0
        # The insides of a string and of lists. A list's items each start with a comma.
        self._text, self._ids, self._logprobs, self._top = bytearray(), bytearray(), bytearray(), bytearray()

    def render(self, suffix: bytes = b"") -> bytes:
        choice, meta = self._choice, self._meta
        self._text += encode("".join(choice.pieces[self._pieces :]))[1:-1]
        for id in choice.ids[meta.completion_tokens :]:
            self._ids += b",%d" % id
        if self._body.return_logprob:
            self._add_logprobs(meta.completion_tokens)
        self._pieces, meta.completion_tokens = len(choice.pieces), len(choice.ids)
        meta.cached_tokens = choice.cached_tokens
        if choice.finish:
            meta.finish_reason = Stopped(choice.matched) if choice.finish == "stop" else Length(len(choice.ids))
            if self._keeps_stop:
                self._text += encode(stop_text(choice))[1:-1]
        parts = b'{"text":"', self._text, b'","output_ids":[', self._ids[1:], b'],"meta_info":', encode(meta), suffix
        return b"".join((*parts, b"}"))

    def _add_logprobs(self, start: int) -> None:
        choice, meta, tops = self._choice, self._meta, self._body.top_logprobs_num
        if meta.input_token_logprobs is None:
            meta.input_token_logprobs = self._shared.once(choice.prompt, "logprobs", self._input_logprobs)
            if tops:
                meta.input_top_logprobs = self._shared.once(choice.prompt, "top", self._input_alternatives)
        for id, score in zip(choice.ids[start:], choice.scores[start:], strict=True):
            self._logprobs += b"," + encode(self._entry(id, score.logprob))
            if tops:
                self._top += b"," + encode(self._alternatives(score))
        meta.output_token_logprobs = Raw(b"[" + self._logprobs[1:] + b"]")
        if tops:
            meta.output_top_logprobs = Raw(b"[" + self._top[1:] + b"]")

    def _scored_input(self) -> tuple[list[int], list[Logprob]]:
        prompt = self._choice.prompt
        first = self._body.logprob_start_len if prompt.sampling.prompt_logprobs else len(prompt.input_ids)
        return prompt.input_ids[first:], prompt.scores[first:]

    def _input_logprobs(self) -> Raw:
        ids, scores = self._scored_input()
        logprobs = [None, *(score.logprob for score in scores)][: len(ids)]  # SGLang never scores the first
        return Raw(encode(list(map(self._entry, ids, logprobs))))

    def _input_alternatives(self) -> Raw:
        ids, scores = self._scored_input()
        return Raw(encode([None, *map(self._alternatives, scores)][: len(ids)]))

    def _entry(self, id: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, id, self._choice.prompt.tokenizer.token_text(id) if self._body.return_text_in_logprobs else None

    def _alternatives(self, score: Logprob) -> list[tuple[float | None, int, str | None]]:
        return [self._entry(id, logprob) for id, logprob in score.top]


class SGLangWriter:
    def __init__(self, generation: Generation, body: SGLangBody) -> None:
        choices = generation.choices
        self._many = body.batched or len(choices) > 1
        params = sampling_params(body, len(generation.prompts))
        keeps_stop = [bool(own.no_stop_trim) for own in params for _ in range(own.n or 1)]
        self._transcripts = [
            Transcript(choice, id, body, keeps_stop[choice.index], generation.shared)
            for choice, id in zip(choices, body.reply_ids(generation), strict=True)
        ]

    def events(self, choice: Choice) -> list[bytes]:
        return [self._transcripts[choice.index].render(b',"index":%d' % choice.index if self._many else b"")]

    def ending(self) -> list[bytes]:
        return [DONE]

    def whole(self) -> bytes:
        replies = b",".join(transcript.render() for transcript in self._transcripts)
        return b"[%b]" % replies if self._many else replies

    def error(self, problem: Problem) -> bytes:
        return encode(error_body(problem))


class SGLangErrorInfo(Struct):
    message: str
    type: str
    code: int


class SGLangError(Struct):
    error: SGLangErrorInfo


def error_body(problem: Problem) -> SGLangError:
    return SGLangError(SGLangErrorInfo(problem.detail, problem.code, status_of(problem)))
