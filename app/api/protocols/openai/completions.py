"""The request of POST /v1/completions."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from loramux.app.api.protocols.openai.sampling import Sampled
from loramux.app.api.protocols.shared.fields import UNTIL_FULL, Prompts, Unsupported, batch, own_id
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.api.serving.truncation import Truncation
from loramux.app.common.errors import not_supported
from loramux.app.common.settings import Settings

DEFAULT_TOKENS = 16


class CompletionBody(Sampled, kw_only=True):
    prompt: Prompts
    max_tokens: fields.Count | UnsetType | None = UNSET  # type: ignore[assignment]  # null: until the context is full
    echo: bool | None = None
    logprobs: fields.Count | bool | None = None  # true is 1, as in vLLM
    best_of: fields.Choices | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    suffix: Unsupported = None

    @property
    def alternatives(self) -> int | None:
        """None for no logprobs at all."""
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


def translate(body: CompletionBody, settings: Settings) -> list[GenerationRequest]:
    if body.best_of not in (None, body.n or 1):
        raise not_supported("`best_of` is not supported. Ask for `n` choices with `logprobs`, and pick among them.")
    max_tokens = body.max_tokens if isinstance(body.max_tokens, int) else None
    options = body.options(max_tokens, body.alternatives, settings)
    options.prompt_logprobs = options.prompt_logprobs or bool(body.echo and options.logprobs)
    limit, reserved = body.truncate_prompt_tokens, DEFAULT_TOKENS if max_tokens is None else max_tokens
    return [
        GenerationRequest(
            input=prompt,
            truncation=None if limit is None else Truncation(limit, body.truncation_side or "left", reserved),
            **body.target(settings.served_model_name),
            id=own_id(body.request_id, body.rid),
            options=options,
            default_new_tokens=UNTIL_FULL if body.max_tokens is None else DEFAULT_TOKENS,
            add_special_tokens=body.add_special_tokens is not False,
            samples_by_default=True,
        )
        for prompt in batch(body.prompt, "prompt", settings)
    ]
