"""What the replies of chat and completions share: the envelope, the usage and the logprobs of prompts."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.http.writer import ReplyWriter, encode
from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.protocols.openai.errors import error_body
from loramux.app.api.protocols.openai.prediction import CompletionDetails
from loramux.app.api.protocols.openai.sampling import Sampled, StreamOptions
from loramux.app.api.protocols.shared.arrays import experts_as_int32
from loramux.app.api.protocols.shared.tokens import likeliest, stop_text, token_name
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.common.messages import IMPOSSIBLE


class PromptDetails(Struct):
    cached_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    accepted_tokens: int
    completion_tokens_details: CompletionDetails | UnsetType = UNSET  # for a request with a prediction


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int | None  # null for a prompt's token that is not among the likeliest
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]  # by token id


class SGLangExtension(Struct):
    routed_experts: str | None  # of the first choice


class Envelope(Struct, kw_only=True, gc=False):
    id: str
    created: int
    model: str
    system_fingerprint: str  # ID@VERSION, or the base's name
    adapter: AdapterVersion | None
    usage: TokenUsage | UnsetType | None = UNSET
    sglext: SGLangExtension | UnsetType = UNSET


def usage_of(choices: list[Choice]) -> TokenUsage:
    """A prompt counts once, however many choices it has."""
    firsts = {choice.prompt: choice for choice in reversed(choices)}.values()
    prompt = sum(len(choice.prompt.input_ids) for choice in firsts)
    completion = sum(len(choice.ids) for choice in choices)
    details = PromptDetails(sum(choice.cached_tokens for choice in firsts))
    usage = TokenUsage(prompt, completion, prompt + completion, details, sum(each.accepted_tokens for each in choices))
    if choices[0].prompt.request.prediction is not None:
        usage.completion_tokens_details = CompletionDetails.of(choices)
    return usage


class OpenAIWriter(ReplyWriter):
    has_abort_reason = True

    def __init__(self, generation: Generation, body: Sampled, base: str, id_prefix: str) -> None:
        super().__init__(generation, error_body)
        self._sampled = body
        self._options = body.stream_options or StreamOptions()
        adapter = adapter_version(generation.choices[0].prompt)
        self._envelope: dict[str, Any] = {
            "id": f"{id_prefix}-{generation.id}",
            "created": int(time.time()),
            "model": body.model or base,
            "system_fingerprint": f"{adapter.id}@{adapter.version}" if adapter else base,
            "adapter": adapter,
        }

    @abstractmethod
    def _chunks(self, choice: Choice) -> Sequence[Envelope]: ...

    @abstractmethod
    def _empty_chunk(self) -> Envelope: ...

    @abstractmethod
    def _reply(self) -> Envelope: ...

    def events(self, choice: Choice) -> list[bytes]:
        chunks = self._chunks(choice)
        if self._options.include_usage:
            for chunk in chunks:
                chunk.usage = usage_of([choice]) if self._options.continuous_usage_stats else None
        return list(map(encode, chunks))

    def ending(self) -> list[bytes]:
        if self.generation.problem or not (self._options.include_usage or self._sampled.return_routed_experts):
            return super().ending()
        chunk = self._empty_chunk()
        chunk.usage = usage_of(self.generation.choices) if self._options.include_usage else UNSET
        chunk.sglext = self._extension()
        return [encode(chunk), *super().ending()]

    def whole(self) -> bytes:
        reply = self._reply()
        reply.usage, reply.sglext = usage_of(self.generation.choices), self._extension()
        return encode(reply)

    def _extension(self) -> SGLangExtension | UnsetType:
        asked = self._sampled.return_routed_experts
        return SGLangExtension(experts_as_int32(self.generation.choices[0])) if asked else UNSET

    def _read(self, choice: Choice) -> tuple[int, str]:
        start, text = choice.read()
        if choice.finish and (self._sampled.include_stop_str_in_output or self._sampled.no_stop_trim):
            text += stop_text(choice)
        return start, text

    def _name(self, choice: Choice, id: int) -> str:
        return f"token_id:{id}" if self._sampled.return_tokens_as_token_ids else token_name(choice.prompt.tokenizer, id)

    def _stop_reason(self, choice: Choice) -> str | int | None:
        return None if choice.matched in choice.prompt.tokenizer.eos_ids else choice.matched

    def _prompt_logprobs(self, choice: Choice) -> PromptLogprobs | UnsetType:
        if self._sampled.prompt_logprobs is None:
            return UNSET
        return self.shared.once(choice.prompt, "prompt_logprobs", lambda: self._ranked(choice))

    def _ranked(self, choice: Choice) -> PromptLogprobs:
        entries: PromptLogprobs = [None]
        for token, score in zip(choice.prompt.input_ids[1:], choice.prompt.scores, strict=True):
            ranks = {id: rank for rank, (id, _) in enumerate(score.top, 1)}
            pairs = (token, max(score.logprob, IMPOSSIBLE)), *likeliest(score, self._sampled.prompt_logprobs)
            entries.append({str(id): RankedLogprob(p, ranks.get(id), self._name(choice, id)) for id, p in pairs})
        return entries
