"""What the translations to and from other servers' protocols share."""

import math
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from loramux.app.api.http.body import check_shape
from loramux.app.api.protocols.spelling import token_text
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.limits import check_limit
from loramux.app.api.serving.request import invalid
from loramux.app.common.errors import Problem
from loramux.app.common.messages import Logprob
from loramux.app.common.settings import Settings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

T = TypeVar("T")

UNTIL_FULL = 2**31  # as a request's `default_new_tokens`
LONGEST_TOKEN = 16  # characters, on average over a text that is about to be cut

Salt = Annotated[str, Meta(max_length=1024)]
Prompts = str | list[str | int | list[int]]  # a text, ids, or a list of either
# Clients send such fields as a matter of course. `refuse_unsupported` lets through the values that ask for nothing.
Unsupported = Annotated[Any, Meta(description="Not supported: only null, an empty value or the default is taken.")]
Ignored = Annotated[Any, Meta(description="Taken, and without effect on the result.")]

encode = msgspec.json.Encoder().encode


@cache
def unsupported_fields(body: type[Struct]) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in msgspec.structs.fields(body) if field.type == Unsupported]


def refuse_unsupported(body: Struct, path: str = "") -> None:
    for name, default in unsupported_fields(type(body)):
        if getattr(body, name) not in (default, None, "", [], {}):
            raise not_supported(f"`{path}{name}` is not supported. Remove it.")


def not_supported(detail: str) -> Problem:
    return Problem("not_supported", detail)


def batch(given: Prompts, field: str, settings: Settings) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if len(kinds) != 1:
        cause = "mixes texts, ids and lists" if kinds else "is an empty list"
        raise invalid(f"`{field}` {cause}. Send one prompt, or a list of prompts of one kind.")
    prompts: list[Any] = [given] if int in kinds else given
    check_limit(len(prompts), "prompts", settings, "max_choices")
    return prompts


def each(value: T | list[T], count: int, field: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise invalid(f"`{field}` has {len(value)} items for {count} prompts. Send one for each, or one for all.")
    return value


def json_object(given: str | dict[str, Any], field: str, settings: Settings) -> dict[str, Any]:
    """Some fields carry an object as a string, which the body's own limits do not see into."""
    if isinstance(given, dict):
        return given
    check_shape(text := given.encode(), f"`{field}`", settings)
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise invalid(f"`{field}` must hold a JSON object: {str(error)[:200]}.") from None


def truncated(
    prompt: str | list[int], count: int, keep: Literal["first", "last"], special_tokens: bool, reserved: int
) -> Callable[[ModelTokenizer, int], list[int]]:
    """An input of `count` tokens at most, or for -1 as many as leave room for `reserved` new ones.

    The tokens that the tokenizer adds to a text, such as BOS, are among them. The cost follows `count`.
    """

    if not count:
        raise invalid("`truncate_prompt_tokens` is 0. Give the tokens to keep, or -1 for as many as fit.")

    def cut(ids: list[int], size: int) -> list[int]:
        return ids[:size] if keep == "first" else ids[max(0, len(ids) - size) :]

    def tokenize(tokenizer: ModelTokenizer, max_context: int) -> list[int]:
        size = min(count, max_context + 1) if count > 0 else max(1, max_context - reserved)
        if isinstance(prompt, list):
            return cut(prompt, size)
        length = LONGEST_TOKEN * size + 4096
        while True:
            part = prompt[:length] if keep == "first" else prompt[-length:]
            encoding = tokenizer.tokenize(part, special_tokens, details=True)
            if len(part) == len(prompt) or len(encoding.ids) > size + 256:  # the cut changes the word that it splits
                break
            length *= 2
        ids, added = encoding.ids, encoding.special_tokens_mask
        if len(ids) <= size or all(added):
            return list(ids)
        start, end = added.index(0), len(ids) - added[::-1].index(0)
        return [*ids[:start], *cut(ids[start:end], max(0, size - sum(added))), *ids[end:]]

    return tokenize


def stop_text(choice: Choice) -> str:
    """What the text leaves out at its end, for callers that want it."""
    matched, prompt = choice.matched, choice.prompt
    if not isinstance(matched, int):
        return choice.matched_text
    skipped = matched in prompt.tokenizer.special_ids and prompt.request.options.skip_special_tokens is not False
    return "" if skipped else token_text(prompt.tokenizer, matched)


def floats(choice: Choice) -> list[float]:
    assert choice.embedding is not None
    values: list[float] = choice.embedding.tolist()
    return values


def likeliest(score: Logprob, count: int | None) -> list[tuple[int, float]]:
    """Processed logprobs can leave fewer possible tokens than were asked for."""
    return [(id, logprob) for id, logprob in score.top[: count or 0] if logprob > -math.inf]
