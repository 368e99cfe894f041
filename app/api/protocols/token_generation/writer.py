"""The reply of POST /inference/v1/generate."""

from typing import Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.protocols.openai.sampling import Sampled
from loramux.app.api.protocols.openai.writer import Envelope, OpenAIWriter, PromptLogprobs
from loramux.app.api.protocols.shared.arrays import (
    RawExperts,
    experts_as_npy,
    experts_as_raw,
    npy_base64,
    sampling_mask,
)
from loramux.app.api.protocols.shared.tokens import listed, token_bytes
from loramux.app.api.protocols.token_generation.body import PADDING, TokensBody
from loramux.app.api.serving.choice import Choice, Finish, Prompt
from loramux.app.api.serving.generation import Generation
from loramux.app.common.messages import IMPOSSIBLE, Logprob


class TokenCandidate(Struct, gc=False):
    """Clients of vLLM before 0.32 read the id in `token`, and later ones read `token_id`."""

    token_id: int
    token: str
    logprob: float
    rank: int | None  # null for one that is not among the likeliest that were asked for
    bytes: list[int] | UnsetType = UNSET


class SampledToken(TokenCandidate):
    top_logprobs: list[TokenCandidate] = []  # the token itself comes first


class SampledTokens(Struct):
    content: list[SampledToken]


class WeightVersionSpan(Struct):
    version: str  # ID@VERSION, or the base's name
    start: int
    end: int


class TokensChoice(Struct, kw_only=True, gc=False):
    index: int
    token_ids: list[int]
    text: str | UnsetType = UNSET
    finish_reason: Finish | None
    stop_reason: str | int | None
    logprobs: SampledTokens | None = None
    sampling_mask: list[list[int]] | None = None
    routed_experts: str | RawExperts | None = None
    weight_versions: list[WeightVersionSpan] | None = None


class TokensReply(Envelope, kw_only=True):
    """A whole reply, or one event of a stream."""

    request_id: str
    output_mode: Literal["tokens", "text"]
    choices: list[TokensChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_id_logprobs: str | UnsetType = UNSET


class TokensWriter(OpenAIWriter):
    def __init__(self, generation: Generation, body: TokensBody, base: str) -> None:
        self._body, self._params, self._with_text = body, body.sampling_params, body.output_mode == "text"
        as_ids = not self._with_text or self._params.return_tokens_as_token_ids
        shape = Sampled(
            model=body.model,
            stream_options=body.stream_options,
            return_tokens_as_token_ids=as_ids,
            prompt_logprobs=self._params.prompt_logprobs,
            include_stop_str_in_output=self._params.include_stop_str_in_output or self._params.no_stop_trim,
        )
        super().__init__(generation, shape, base, "generate-tokens")
        self._envelope["request_id"] = f"generate-tokens-{body.request_id or generation.id}"
        self._envelope["output_mode"] = body.output_mode or "tokens"
        self._prompt_sent = False

    def _chunks(self, choice: Choice) -> list[TokensReply]:
        return [self._envelop([choice])]

    def _empty_chunk(self) -> TokensReply:
        return TokensReply(**self._envelope, choices=[])

    def _reply(self) -> TokensReply:
        return self._envelop(self.generation.choices)

    def _envelop(self, choices: list[Choice]) -> TokensReply:
        reply = TokensReply(**self._envelope, choices=list(map(self._choice, choices)))
        if not self._prompt_sent:
            self._prompt_sent, prompt = True, choices[0].prompt
            if self._body.return_token_ids or self._params.return_token_ids:
                reply.prompt_token_ids = prompt.input_ids
            reply.prompt_logprobs = self._prompt_logprobs(choices[0])
            if self._params.prompt_logprob_token_ids is not None:
                reply.prompt_token_id_logprobs = _named_in_prompt(prompt, self._params.prompt_logprob_token_ids)
        return reply

    def _ranked(self, choice: Choice) -> PromptLogprobs:
        start = self._params.prompt_logprob_start or 0
        return [entry if at > start else None for at, entry in enumerate(super()._ranked(choice))]

    def _choice(self, choice: Choice) -> TokensChoice:
        start, text = self._read(choice)
        ids, scores = choice.ids[start:], choice.scores[start:]
        reply = TokensChoice(
            index=choice.index,
            token_ids=ids,
            text=text if self._with_text else UNSET,
            finish_reason=choice.finish,
            stop_reason=self._stop_reason(choice),
        )
        if self._params.logprobs is not None or self._params.logprob_token_ids:
            reply.logprobs = SampledTokens([self._token(choice, *pair) for pair in zip(ids, scores, strict=True)])
        if choice.prompt.sampling.sampling_mask:
            reply.sampling_mask = list(map(sampling_mask, scores))
        if choice.finish:  # a request keeps its version, so one span covers it
            version = self._envelope["system_fingerprint"]
            reply.weight_versions = [WeightVersionSpan(version, 0, len(choice.ids))] if choice.ids else []
            form = experts_as_raw if self._params.routed_experts_format == "raw" else experts_as_npy
            reply.routed_experts = form(choice) or None
        return reply

    def _token(self, choice: Choice, token: int, score: Logprob) -> SampledToken:
        prompt, ranks = choice.prompt, {id: rank for rank, (id, _) in enumerate(score.top, 1)}
        logprobs = {token: max(score.logprob, IMPOSSIBLE)} | dict(listed(token, score, prompt, self._params.logprobs))
        entries = [
            (id, self._name(choice, id), logprob, ranks.get(id), self._bytes(prompt, id))
            for id, logprob in logprobs.items()
        ]
        return SampledToken(*entries[0], [TokenCandidate(*entry) for entry in entries])

    def _bytes(self, prompt: Prompt, id: int) -> list[int] | UnsetType:
        return list(token_bytes(prompt.tokenizer, id)) if self._with_text else UNSET


def _named_in_prompt(prompt: Prompt, rows: list[list[int]]) -> str:
    """[rows, longest row] float32, with -inf for padding."""
    table = np.full((len(rows), max(map(len, rows), default=0)), -np.inf, np.float32)
    for out, row, score in zip(table[::-1], rows[::-1], prompt.scores[::-1], strict=False):
        out[np.flatnonzero(np.array(row) != PADDING)] = np.frombuffer(score.named, np.float32)
    return npy_base64(table)
