"""Errors as OpenAI's clients read them."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
RENAMED = {"`max_new_tokens`": "`max_tokens`", "`min_new_tokens`": "`min_tokens`"}


class OpenAIErrorInfo(Struct):
    message: str
    type: str
    param: None
    code: str


class OpenAIError(Struct):
    error: OpenAIErrorInfo


def error_body(problem: Problem) -> OpenAIError:
    type = TYPES.get(status_of(problem), "invalid_request_error" if status_of(problem) < 500 else "server_error")
    return OpenAIError(OpenAIErrorInfo(reworded(problem.detail, RENAMED), type, None, problem.code))


def reworded(message: str, words: dict[str, str]) -> str:
    for ours, theirs in words.items():
        message = message.replace(ours, theirs)
    return message


@contextmanager
def openai_codes() -> Iterator[None]:
    """Applications catch these two by their status and code."""
    try:
        yield
    except Problem as problem:
        if problem.code == "prompt_too_long":
            raise Problem("context_length_exceeded", problem.detail) from None
        if problem.code in ("adapter_not_found", "version_not_found", "tag_not_found", "invalid_adapter_id"):
            detail = f"{problem.detail} `model` takes a name from GET /v1/models."
            raise Problem("model_not_found", detail) from None
        raise
