"""loramux's own POST /generate."""

from typing import Annotated, ClassVar

from msgspec import UNSET, Meta, Struct, UnsetType

from loramux.app.api.http.errors import details
from loramux.app.api.http.writer import ReplyWriter, encode
from loramux.app.api.protocols.shared.arrays import experts_as_npy, named_logprobs, sampling_mask
from loramux.app.api.protocols.shared.conversation import Messages, image_urls, template_messages
from loramux.app.api.protocols.shared.target import Target, User, target_of
from loramux.app.api.protocols.shared.tokens import likeliest, token_text
from loramux.app.api.serving.choice import Choice, Finish, Prompt
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import Chat, GenerationRequest, Options
from loramux.app.common.errors import invalid
from loramux.app.common.messages import Logprob
from loramux.app.common.settings import Settings


class WeightedAdapter(Struct, forbid_unknown_fields=True):
    id: str
    weight: Annotated[float, Meta(ge=-100, le=100)] = 1.0


class GenerateBody(Options, kw_only=True):
    """Give exactly one of `prompt`, `messages` and `input_ids`."""

    TARGET_FIELDS: ClassVar = ("adapter_id", "adapters", "user")

    prompt: str | None = None
    messages: Messages | None = None
    input_ids: list[int] | None = None
    adapter_id: str | None = None
    adapters: Annotated[list[WeightedAdapter], Meta(min_length=1)] | None = None
    user: User = None
    stream: bool | None = None

    def target(self, base: str) -> Target:
        target = target_of(self.adapter_id, self.user)
        if self.adapters:
            if self.adapter_id is not None:
                raise invalid("Give `adapter_id` or `adapters`, not both.")
            target["adapters"] = [(adapter.id, adapter.weight) for adapter in self.adapters]
        return target


class AdapterVersion(Struct):
    id: str
    version: int


class MixedVersion(AdapterVersion):
    weight: float


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    accepted_tokens: int


class Alternative(Struct):
    id: int
    text: str
    logprob: float


class GenerateReply(Struct, kw_only=True, gc=False):
    """A whole reply, or one event of a stream."""

    id: str
    index: int | UnsetType = UNSET
    text: str
    output_ids: list[int]
    output_logprobs: list[float] | UnsetType = UNSET
    top_logprobs: list[list[Alternative]] | UnsetType = UNSET
    token_id_logprobs: list[list[float]] | UnsetType = UNSET
    sampling_mask: list[list[int]] | UnsetType = UNSET
    prompt_logprobs: list[float | None] | UnsetType = UNSET
    prompt_top_logprobs: list[list[Alternative] | None] | UnsetType = UNSET
    prompt_token_id_logprobs: list[list[float] | None] | UnsetType = UNSET
    routed_experts: str | UnsetType = UNSET
    finish_reason: Finish | UnsetType = UNSET
    adapter: AdapterVersion | UnsetType | None = UNSET
    adapters: list[MixedVersion] | UnsetType = UNSET
    usage: Usage | UnsetType = UNSET


def translate(body: GenerateBody, settings: Settings) -> GenerationRequest:
    messages = body.messages
    chat = Chat(template_messages(messages, settings), images=image_urls(messages)) if messages else None
    inputs = [given for given in (body.prompt, chat, body.input_ids) if given is not None]
    if len(inputs) != 1:
        raise invalid(f"Give exactly one of `prompt`, `messages` and `input_ids`. This request has {len(inputs)}.")
    return GenerationRequest(input=inputs[0], **body.target(settings.served_model_name), options=body)


class NativeWriter(ReplyWriter):
    has_abort_reason = True

    def __init__(self, generation: Generation, body: GenerateBody) -> None:
        super().__init__(generation, lambda problem: {"id": generation.id, "error": details(problem)})
        self._mixed = body.adapters is not None
        self._many = len(generation.choices) > 1

    def events(self, choice: Choice) -> list[bytes]:
        return [encode(self._news(choice))]

    def whole(self) -> bytes:
        replies = [self._news(choice) for choice in self.generation.choices]
        return encode(replies if self._many else replies[0])

    def _news(self, choice: Choice) -> GenerateReply:
        start, text = choice.read()
        reply = GenerateReply(id=self.generation.id, text=text, output_ids=choice.ids[start:])
        prompt, sampling = choice.prompt, choice.prompt.sampling
        if self._many:
            reply.index = choice.index
        if sampling.logprobs:
            reply.output_logprobs = [score.logprob for score in choice.scores[start:]]
            if sampling.top_logprobs:
                reply.top_logprobs = [alternatives(score, prompt) for score in choice.scores[start:]]
            if sampling.logprob_token_ids:
                reply.token_id_logprobs = list(map(named_logprobs, choice.scores[start:]))
            if sampling.sampling_mask:
                reply.sampling_mask = list(map(sampling_mask, choice.scores[start:]))
        if sampling.prompt_logprobs and not start:
            once, scores = self.shared.once, prompt.scores
            reply.prompt_logprobs = once(prompt, "logprobs", lambda: [None, *(score.logprob for score in scores)])
            if sampling.top_logprobs:
                reply.prompt_top_logprobs = once(
                    prompt, "top", lambda: [None, *(alternatives(score, prompt) for score in scores)]
                )
            if sampling.logprob_token_ids or sampling.prompt_logprob_token_ids:
                reply.prompt_token_id_logprobs = once(prompt, "named", lambda: [None, *map(named_logprobs, scores)])
        if choice.finish:
            reply.finish_reason = choice.finish
            reply.routed_experts = experts_as_npy(choice)
            reply.usage = Usage(len(prompt.input_ids), len(choice.ids), choice.cached_tokens, choice.accepted_tokens)
            reply.adapter = adapter_version(prompt)
            if self._mixed:
                weights = (weight for _, weight in prompt.request.adapters)
                reply.adapters = [MixedVersion(*v, weight) for v, weight in zip(prompt.versions, weights, strict=True)]
        return reply


def adapter_version(prompt: Prompt) -> AdapterVersion | None:
    """None for the base model, and for a mix."""
    return AdapterVersion(*prompt.versions[0]) if len(prompt.versions) == 1 else None


def alternatives(score: Logprob, prompt: Prompt) -> list[Alternative]:
    top = likeliest(score, prompt.sampling.top_logprobs)
    return [Alternative(id, token_text(prompt.tokenizer, id), logprob) for id, logprob in top]
