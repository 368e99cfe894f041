"""Fields that several protocols' bodies have, and their translation."""

from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from loramux.app.api.http.body import check_shape
from loramux.app.api.limits import check_limit
from loramux.app.api.serving.request import Options
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.settings import Settings

T = TypeVar("T")

UNTIL_FULL = 2**31  # as a request's `default_new_tokens`

Salt = Annotated[str, Meta(max_length=1024)]
Prompts = str | list[str | int | list[int]]  # a text, ids, or a list of either
# Clients send such fields as a matter of course. `refuse_unsupported` lets through the values that ask for nothing.
Unsupported = Annotated[Any, Meta(description="Not supported: only null, an empty value or the default is taken.")]
Ignored = Annotated[Any, Meta(description="Taken, and without effect on the result.")]


@cache
def unsupported_fields(body: type[Struct]) -> dict[str, Any]:
    """Their defaults, by name."""
    return {field.name: field.default for field in msgspec.structs.fields(body) if field.type == Unsupported}


def refuse_unsupported(body: Struct, path: str = "") -> None:
    for name, default in unsupported_fields(type(body)).items():
        if getattr(body, name) not in (default, None, "", [], {}):
            raise not_supported(f"`{path}{name}` is not supported. Remove it.")


def own_id(*given: object) -> str | None:
    """The caller's name for its request. Only a text can be aborted by."""
    return next((id for id in given if isinstance(id, str)), None)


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


def options_of(body: Struct, **translated: Any) -> Options:
    """Each option comes from the body's supported field of the same name, unless it is among the `translated`."""
    refused = unsupported_fields(type(body))
    same = {key: getattr(body, key) for key in Options.__struct_fields__ if hasattr(body, key) and key not in refused}
    return Options(**same | translated)
