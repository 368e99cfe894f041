"""OpenAI's errors, with the names that the Responses API has for chat's fields."""

from loramux.app.api.protocols.openai import errors as openai
from loramux.app.common.errors import Problem

RENAMED = {
    "`max_tokens`": "`max_output_tokens`",
    "`reasoning_effort`": "`reasoning.effort`",
    "`response_format`": "`text.format`",
}


def error_body(problem: Problem) -> openai.OpenAIError:
    body = openai.error_body(problem)
    body.error.message = openai.reworded(body.error.message, RENAMED)
    return body
