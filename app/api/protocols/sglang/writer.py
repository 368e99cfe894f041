"""The reply of SGLang's /generate. Each event of a stream repeats all of the text so far."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Raw, Struct

from loramux.app.api.http.shared_json import SharedJson
from loramux.app.api.http.writer import ReplyWriter, encode
from loramux.app.api.protocols.sglang.bodies import SGLangBody, sampling_params
from loramux.app.api.protocols.sglang.errors import error_body
from loramux.app.api.protocols.shared.arrays import experts_as_int32, named_logprobs, sampling_mask
from loramux.app.api.protocols.shared.tokens import stop_text
from loramux.app.api.serving.choice import Choice, Finish
from loramux.app.api.serving.generation import Generation
from loramux.app.common.messages import Logprob


class Stopped(Struct, tag="stop"):
    matched: str | int | None


class Length(Struct, tag="length"):
    length: int


class Aborted(Struct, tag="abort"):
    message: str = "Aborted"
    status_code: None = None
    err_type: None = None


class MetaInfo(Struct, omit_defaults=True, gc=False):
    id: str
    finish_reason: Stopped | Length | Aborted | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    input_token_logprobs: Raw | None = None
    output_token_logprobs: Raw | None = None
    input_top_logprobs: Raw | None = None
    output_top_logprobs: Raw | None = None
    input_token_ids_logprobs: Raw | None = None
    output_token_ids_logprobs: Raw | None = None
    output_token_sampling_mask: Raw | None = None
    output_token_sampling_logprobs: Raw | None = None
    output_token_sampling_mask_length: int | None = None
    routed_experts: str | None = None


class SGLangReply(Struct, kw_only=True):
    """A whole reply, or one event of a stream."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | msgspec.UnsetType = msgspec.UNSET


class Transcript:
    """A choice so far, as an SGLangReply. Each event repeats all of it, so each part is encoded only once."""

    def __init__(self, choice: Choice, id: str, body: SGLangBody, keeps_stop: bool, shared: SharedJson) -> None:
        self._choice = choice
        self._shared = shared
        self._body = body
        self._keeps_stop = keeps_stop
        self._meta = MetaInfo(id, None, len(choice.prompt.input_ids), 0, 0)
        # The insides of a string and of lists. A list's items each start with a comma.
        self._text, self._ids = bytearray(), bytearray()
        self._lists: defaultdict[str, bytearray] = defaultdict(bytearray)  # by their fields of MetaInfo

    def render(self, suffix: bytes = b"") -> bytes:
        choice, meta = self._choice, self._meta
        start, text = choice.read()
        self._text += encode(text)[1:-1]
        for id in choice.ids[start:]:
            self._ids += b",%d" % id
        if self._body.return_logprob:
            self._add_logprobs(start)
        if self._body.return_sampling_mask:
            self._extend("output_token_sampling_mask", map(sampling_mask, choice.scores[start:]))
            self._extend("output_token_sampling_logprobs", (each.sampling_logprob for each in choice.scores[start:]))
            meta.output_token_sampling_mask_length = len(choice.ids)
        meta.completion_tokens, meta.cached_tokens = len(choice.ids), choice.cached_tokens
        if choice.finish:
            reasons: dict[Finish, Stopped | Length | Aborted]
            reasons = {"stop": Stopped(choice.matched), "length": Length(len(choice.ids)), "abort": Aborted()}
            meta.finish_reason = reasons[choice.finish]
            meta.routed_experts = experts_as_int32(choice)
            if self._keeps_stop:
                self._text += encode(stop_text(choice))[1:-1]
        parts = b'{"text":"', self._text, b'","output_ids":[', self._ids[1:], b'],"meta_info":', encode(meta), suffix
        return b"".join((*parts, b"}"))

    def _add_logprobs(self, start: int) -> None:
        choice, meta, tops = self._choice, self._meta, self._body.top_logprobs_num
        named = choice.prompt.sampling.logprob_token_ids
        if meta.input_token_logprobs is None:
            meta.input_token_logprobs = self._shared.once(choice.prompt, "logprobs", self._input_logprobs)
            if tops:
                meta.input_top_logprobs = self._shared.once(choice.prompt, "top", self._input_alternatives)
            if named or choice.prompt.sampling.prompt_logprob_token_ids:
                meta.input_token_ids_logprobs = self._shared.once(choice.prompt, "named", self._input_named)
        scores = choice.scores[start:]
        self._extend("output_token_logprobs", map(self._entry, choice.ids[start:], (each.logprob for each in scores)))
        if tops:
            self._extend("output_top_logprobs", map(self._alternatives, scores))
        if named:
            self._extend("output_token_ids_logprobs", (self._named(named, score) for score in scores))

    def _extend(self, field: str, items: Iterable[object]) -> None:
        inside = self._lists[field]
        for item in items:
            inside += b"," + encode(item)
        setattr(self._meta, field, Raw(b"[" + inside[1:] + b"]"))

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

    def _input_named(self) -> Raw:
        prompt, (ids, scores) = self._choice.prompt, self._scored_input()
        length = len(prompt.input_ids)
        named = (prompt.sampling.named_in_prompt(position, length) for position in range(length - len(scores), length))
        return Raw(encode([None, *map(self._named, named, scores)][: len(ids)]))

    def _named(self, ids: list[int], score: Logprob) -> list[tuple[float | None, int, str | None]]:
        return list(map(self._entry, ids, named_logprobs(score)))

    def _entry(self, id: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, id, self._choice.prompt.tokenizer.token_text(id) if self._body.return_text_in_logprobs else None

    def _alternatives(self, score: Logprob) -> list[tuple[float | None, int, str | None]]:
        return [self._entry(id, logprob) for id, logprob in score.top]


class SGLangWriter(ReplyWriter):
    has_abort_reason = True

    def __init__(self, generation: Generation, body: SGLangBody) -> None:
        super().__init__(generation, error_body)
        choices = generation.choices
        self._many = body.batched or len(choices) > 1
        params = sampling_params(body, len(generation.prompts))
        keeps_stop = [bool(own.no_stop_trim) for own in params for _ in range(own.n or 1)]
        self._transcripts = [
            Transcript(choice, id, body, keeps_stop[choice.index], self.shared)
            for choice, id in zip(choices, body.reply_ids(generation), strict=True)
        ]

    def events(self, choice: Choice) -> list[bytes]:
        return [self._transcripts[choice.index].render(b',"index":%d' % choice.index if self._many else b"")]

    def whole(self) -> bytes:
        replies = b",".join(transcript.render() for transcript in self._transcripts)
        return b"[%b]" % replies if self._many else replies
