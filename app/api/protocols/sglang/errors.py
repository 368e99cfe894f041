"""Errors as SGLang's clients read them."""

from msgspec import Struct

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem


class SGLangErrorInfo(Struct):
    message: str
    type: str
    code: int


class SGLangError(Struct):
    error: SGLangErrorInfo


def error_body(problem: Problem) -> SGLangError:
    return SGLangError(SGLangErrorInfo(problem.detail, problem.code, status_of(problem)))
