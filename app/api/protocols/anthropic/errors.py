"""Errors as Anthropic's clients read them."""

from typing import Literal

from msgspec import Struct

from loramux.app.api.http.errors import status_of
from loramux.app.api.protocols.openai.errors import RENAMED, reworded
from loramux.app.common.errors import Problem

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
REWORDED = RENAMED | {  # what is said in chat's words
    "Set `reasoning_effort` to": "Remove `thinking`, and set `output_config.effort` to",
    "`reasoning_effort`": "`thinking`",
    "`thinking_token_budget`": "`thinking.budget_tokens`",
    "`response_format`": "`output_config.format`",
    "`tool_choice` is 'required'": "`tool_choice` is 'any'",
    "Send 'required' or a function's name": "Send 'any' or 'tool'",
    "`Authorization: Bearer KEY`": "`x-api-key`",
}


class AnthropicErrorInfo(Struct):
    type: str
    message: str
    code: str


class AnthropicError(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: AnthropicErrorInfo


def error_body(problem: Problem) -> AnthropicError:
    type = TYPES.get(status_of(problem), "invalid_request_error")
    return AnthropicError(error=AnthropicErrorInfo(type, reworded(problem.detail, REWORDED), problem.code))
