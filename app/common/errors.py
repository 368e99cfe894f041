"""The one exception for a failure that the caller is told of. `api/http/errors.py` gives it its HTTP status."""


class Problem(Exception):
    """A failure to report to the caller. `code` is stable; `detail` names the cause and the remedy.

    Where one code has two statuses, `kind` tells them apart as "code/variant". Callers see only the code.
    """

    def __init__(self, kind: str, detail: str, retry_after: int = 1) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.code = kind.partition("/")[0]
        self.detail = detail
        self.retry_after = retry_after  # seconds, for a failure that passes

    def __str__(self) -> str:
        return self.detail


def invalid(detail: str) -> Problem:
    return Problem("invalid_request", detail)


def not_supported(detail: str) -> Problem:
    return Problem("not_supported", detail)
