"""The reply of POST /v1/completions."""

from functools import cache
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.protocols.openai.completions import CompletionBody
from loramux.app.api.protocols.openai.writer import Envelope, OpenAIWriter, PromptLogprobs
from loramux.app.api.protocols.shared.arrays import experts_as_npy
from loramux.app.api.protocols.shared.tokens import likeliest, listed
from loramux.app.api.serving.choice import Choice, Finish, Prompt
from loramux.app.api.serving.generation import Generation
from loramux.app.common.messages import IMPOSSIBLE, Logprob
from loramux.app.tokenizer.detokenizer import Detokenizer


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, kw_only=True, gc=False):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    routed_experts: str | UnsetType = UNSET


class Completion(Envelope, kw_only=True):
    """A whole reply, or one event of a stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class Offsets:
    """Where each token starts in the text. The tokens of one character share its offset."""

    def __init__(self, choice: Choice, start: int, continued: list[int]) -> None:
        self._detokenizer = Detokenizer(choice.prompt.tokenizer.backend, choice.prompt.skipped_ids, continued)
        self._length = start

    def next(self, id: int) -> int:
        offset = self._length
        self._length += len(self._detokenizer.push(id))
        return offset


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt.request.input, str):
        return prompt.request.input
    skip = prompt.request.options.skip_special_tokens is not False
    return str(prompt.tokenizer.backend.decode(prompt.input_ids, skip))


class CompletionWriter(OpenAIWriter):
    def __init__(self, generation: Generation, body: CompletionBody, base: str) -> None:
        super().__init__(generation, body, base, "cmpl")
        self._body = body
        self._offsets: dict[Choice, Offsets] = {}
        self._prompt_text = cache(prompt_text)

    def _chunks(self, choice: Choice) -> list[Completion]:
        return [Completion(**self._envelope, choices=[self._choice(choice)])]

    def _empty_chunk(self) -> Completion:
        return Completion(**self._envelope, choices=[])

    def _reply(self) -> Completion:
        return Completion(**self._envelope, choices=[self._choice(choice) for choice in self.generation.choices])

    def _choice(self, choice: Choice) -> CompletionChoice:
        start, text = self._read(choice)
        body, prompt_ids = self._body, choice.prompt.input_ids
        shared, echoes = self.shared, body.echo and not start
        echoed = self._prompt_text(choice.prompt) if echoes else ""
        reply = CompletionChoice(
            index=choice.index,
            text=shared.before(choice.prompt, "text", lambda: echoed, text) if echoes else text,
            logprobs=None,
            finish_reason=choice.finish,
            stop_reason=self._stop_reason(choice),
            routed_experts=experts_as_npy(choice),
        )
        if body.alternatives is not None:
            reply.logprobs = CompletionLogprobs([], [], [], [])
            if not start:
                self._offsets[choice] = Offsets(choice, len(echoed), prompt_ids)
            scores: list[Logprob | None] = [*choice.scores[start:]]
            self._add(reply.logprobs, choice, choice.ids[start:], scores, self._offsets[choice])
            if echoes:
                self._prepend_prompt(reply.logprobs, choice)
        if body.return_token_ids:
            reply.token_ids = choice.ids[start:]
            reply.prompt_token_ids = UNSET if start else shared.once(choice.prompt, "ids", lambda: prompt_ids)
        if not start:
            reply.prompt_logprobs = self._prompt_logprobs(choice)
        return reply

    def _prepend_prompt(self, own: CompletionLogprobs, choice: Choice) -> None:
        @cache
        def echo() -> CompletionLogprobs:
            logprobs = CompletionLogprobs([], [], [], [])
            ids, scores = choice.prompt.input_ids, choice.prompt.scores
            self._add(logprobs, choice, ids, [None, *scores], Offsets(choice, 0, []), echoed=True)
            return logprobs

        before, prompt = self.shared.before, choice.prompt
        own.tokens = before(prompt, "tokens", lambda: echo().tokens, own.tokens)
        own.token_logprobs = before(prompt, "logprobs", lambda: echo().token_logprobs, own.token_logprobs)
        own.top_logprobs = before(prompt, "top", lambda: echo().top_logprobs, own.top_logprobs)
        own.text_offset = before(prompt, "offsets", lambda: echo().text_offset, own.text_offset)

    def _add(
        self, logprobs: CompletionLogprobs, choice: Choice, ids: list[int], scores: list[Logprob | None], at: Offsets,
        echoed: bool = False,
    ) -> None:  # fmt: skip
        count = self._body.alternatives
        for token, score in zip(ids, scores, strict=True):
            logprobs.tokens.append(self._name(choice, token))
            logprobs.text_offset.append(at.next(token))
            if score is None:
                logprobs.token_logprobs.append(None)
                logprobs.top_logprobs.append(None)
                continue
            logprob = max(score.logprob, IMPOSSIBLE)
            others = likeliest(score, count) if echoed else listed(token, score, choice.prompt, count)
            logprobs.token_logprobs.append(logprob)
            top: dict[str, float] = {}
            for id, value in [*others, (token, logprob)]:
                top.setdefault(self._name(choice, id), value)  # of two tokens with one text, the likelier
            logprobs.top_logprobs.append(top)
