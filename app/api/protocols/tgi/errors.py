"""Errors as TGI's and LoRAX's clients read them."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from loramux.app.api.http.errors import FixedStatus, status_of
from loramux.app.common.errors import Problem

TYPES = {
    400: "validation",
    413: "validation",
    422: "validation",
    429: "overloaded",
    500: "generation",
    503: "generation",
}


class TGIError(Struct):
    error: str
    error_type: str


def error_body(problem: Problem) -> TGIError:
    """Clients choose their exception by the type, or by the status if they do not know it."""
    return TGIError(problem.detail, TYPES.get(status_of(problem), problem.code))


@contextmanager
def tgi_statuses() -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        if status_of(problem) == 400 and problem.code != "malformed_json":
            raise FixedStatus(422, problem.code, problem.detail) from None
        raise
