"""SGLang's /generate, /load_lora_adapter and /unload_lora_adapter."""

from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from litestar import Request, Router, post
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict

from loramux.app.api import request as fields
from loramux.app.api.access import ADMIN
from loramux.app.api.adapters import Adapters
from loramux.app.api.body import decode_json, read_json
from loramux.app.api.callers import caller
from loramux.app.api.generation import Choice, Generation
from loramux.app.api.problems import errors_as
from loramux.app.api.request import GenerationRequest, Options, check_limit, invalid
from loramux.app.api.service import Service
from loramux.app.errors import Problem
from loramux.app.messages import Score
from loramux.app.registry.views import AdapterRecord
from loramux.app.settings import Settings

T = TypeVar("T")

LISTED = 100  # `loaded_adapters` names this many at most, so that loading costs the same with thousands
encode = msgspec.json.Encoder().encode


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
    # Clients send these as a matter of course. Only the values that ask for nothing are taken.
    spaces_between_special_tokens: bool | None = None  # without effect on fast tokenizers, in SGLang too
    no_stop_trim: bool | None = None
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    stop_regex: str | list[str] | None = None


class SGLangBody(Struct, forbid_unknown_fields=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    lora_path: str | list[str | None] | None = None
    rid: str | list[str] | None = None
    extra_key: Annotated[str, Meta(max_length=1024)] | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: fields.Count | None = None
    return_text_in_logprobs: bool = False
    stream: bool = False
    log_metrics: bool = True

    @property
    def batched(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))


OWN_FIELDS = set(SGLangBody.__struct_fields__) - {"input_ids", "stream"}


class LoadBody(Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_path: str
    pinned: bool | None = None
    lora_id: None = None


class UnloadBody(Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_id: None = None


class UpdateReply(Struct):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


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


def read_generate(content: bytes) -> SGLangBody:
    try:
        return decode_json(content, SGLangBody)
    except Problem as problem:
        if "unknown field" not in problem.detail:
            raise
        marker = min(OWN_FIELDS.intersection(decode_json(content, dict[str, Raw])))
        raise invalid(f"A body with `{marker}` is read as SGLang's. {problem}") from None


def is_sglang(content: bytes) -> bool:
    names = decode_json(content, dict[str, Raw]).keys()
    return not names.isdisjoint(OWN_FIELDS) and names.isdisjoint(("prompt", "messages"))


def translate(body: SGLangBody, settings: Settings) -> list[GenerationRequest]:
    if (body.text is None) == (body.input_ids is None):
        raise invalid("Give exactly one of `text` and `input_ids`.")
    if body.input_ids and len(set(map(type, body.input_ids))) > 1:
        raise invalid("`input_ids` mixes ids and lists. Send a list of ids, or a list of such lists.")
    given = body.input_ids if body.text is None else body.text
    inputs = cast("list[str | list[int]]", given if body.batched else [given])
    if not inputs:
        raise invalid("`text` is an empty list. Send at least one prompt.")
    check_limit(len(inputs), "prompts", settings, "max_choices")
    if isinstance(body.rid, list) and len(body.rid) != len(inputs):
        raise invalid(f"`rid` has {len(body.rid)} items for {len(inputs)} prompts. Send one for each.")
    params = each(body.sampling_params or SamplingParams(), len(inputs), "sampling_params")
    adapters: list[str | None] = each(body.lora_path, len(inputs), "lora_path")
    return [
        GenerationRequest(
            input=input,
            adapters=[] if adapter is None else [(adapter, 1.0)],
            options=translate_options(body, param),
            default_new_tokens=2**31 if param.max_new_tokens is None else 128,
        )
        for input, param, adapter in zip(inputs, params, adapters, strict=True)
    ]


def each(value: T | list[T], count: int, field: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise invalid(f"`{field}` has {len(value)} items for {count} prompts. Send one for each, or one for all.")
    return value


def translate_options(body: SGLangBody, params: SamplingParams) -> Options:
    given = {name: value for name, value in asdict(params).items() if value not in (None, msgspec.UNSET)}
    for name in ("no_stop_trim", "json_schema", "regex", "ebnf", "structural_tag", "stop_regex"):
        if given.pop(name, None):
            raise Problem(400, "not_supported", f"`sampling_params.{name}` is not supported. Remove it.")
    given.pop("spaces_between_special_tokens", None)
    defaults: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
    options = Options(seed=given.pop("sampling_seed", None), cache_salt=body.extra_key, **(defaults | given))
    if body.return_logprob:
        options.logprobs, options.top_logprobs = True, body.top_logprobs_num
        options.prompt_logprobs = body.logprob_start_len not in (None, -1)
    return options


class Transcript:
    """A choice so far, as JSON. Each event repeats all of it, so each part is encoded once and then only copied."""

    def __init__(self, choice: Choice, id: str, body: SGLangBody) -> None:
        self._choice = choice
        self._body = body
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
        parts = b'{"text":"', self._text, b'","output_ids":[', self._ids[1:], b'],"meta_info":', encode(meta), suffix
        return b"".join((*parts, b"}"))

    def _add_logprobs(self, start: int) -> None:
        choice, meta, tops = self._choice, self._meta, self._body.top_logprobs_num
        if meta.input_token_logprobs is None:
            first = self._body.logprob_start_len if choice.prompt.sampling.prompt_logprobs else meta.prompt_tokens
            ids, scores = choice.prompt.input_ids[first:], choice.prompt_scores[first:]
            logprobs = [None, *(score.logprob for score in scores)][: len(ids)]  # SGLang never scores the first
            meta.input_token_logprobs = Raw(encode(list(map(self._entry, ids, logprobs))))
            if tops:
                meta.input_top_logprobs = Raw(encode([None, *map(self._alternatives, scores)][: len(ids)]))
        for id, score in zip(choice.ids[start:], choice.scores[start:], strict=True):
            self._logprobs += b"," + encode(self._entry(id, score.logprob))
            if tops:
                self._top += b"," + encode(self._alternatives(score))
        meta.output_token_logprobs = Raw(b"[" + self._logprobs[1:] + b"]")
        if tops:
            meta.output_top_logprobs = Raw(b"[" + self._top[1:] + b"]")

    def _entry(self, id: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, id, self._choice.prompt.codec.token_text(id) if self._body.return_text_in_logprobs else None

    def _alternatives(self, score: Score) -> list[tuple[float | None, int, str | None]]:
        return [self._entry(id, logprob) for id, logprob in score.top]


class SGLangWriter:
    def __init__(self, generation: Generation, body: SGLangBody) -> None:
        choices = generation.choices
        self._many = body.batched or len(choices) > 1
        if isinstance(body.rid, list) and len(body.rid) == len(choices):
            ids = body.rid
        else:
            id = body.rid if isinstance(body.rid, str) else generation.id
            ids = [f"{id}_{choice.index}" for choice in choices] if self._many else [id]
        self._transcripts = [Transcript(choice, id, body) for choice, id in zip(choices, ids, strict=True)]

    def event(self, choice: Choice) -> bytes:
        return self._transcripts[choice.index].render(b',"index":%d' % choice.index if self._many else b"")

    def whole(self) -> bytes:
        replies = b",".join(transcript.render() for transcript in self._transcripts)
        return b"[%b]" % replies if self._many else replies

    def error(self, problem: Problem) -> bytes:
        return encode(error_body(problem))


def error_body(problem: Problem) -> dict[Literal["error"], dict[str, Any]]:
    return {"error": {"message": problem.detail, "type": problem.code, "code": problem.status}}


def sglang_admin_router(service: Service) -> Router:
    settings = service.settings

    async def loaded(adapters: Adapters, *changed: AdapterRecord) -> UpdateReply:
        records = [*(await adapters.page(limit=LISTED)).adapters, *changed]
        return UpdateReply(True, "", {record.id: f"{record.id}@{record.version}" for record in records})

    def refuse(problem: Problem) -> UpdateReply:
        return UpdateReply(False, problem.detail, {})

    @post("/load_lora_adapter", status_code=200)
    async def load_lora_adapter(request: Request[Any, Any, Any]) -> UpdateReply:
        """SGLang's way to register an adapter. Loading a name again makes its next version."""
        body = await read_json(request, LoadBody, settings)
        adapters = service.adapters(caller(request))
        record, _ = await adapters.put(body.lora_name, body.lora_path, body.pinned)
        return await loaded(adapters, record)

    @post("/unload_lora_adapter", status_code=200)
    async def unload_lora_adapter(request: Request[Any, Any, Any]) -> UpdateReply:
        """SGLang's way to delete an adapter."""
        adapters = service.adapters(caller(request))
        await adapters.delete((await read_json(request, UnloadBody, settings)).lora_name)
        return await loaded(adapters)

    handlers = [load_lora_adapter, unload_lora_adapter]
    return Router("/", route_handlers=handlers, opt=ADMIN | errors_as(refuse))
