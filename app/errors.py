"""The one exception that becomes an HTTP error."""


class Problem(Exception):
    """A failure to report to the caller. `code` is stable; `detail` names the cause and the remedy."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(status, code, detail)
        self.status = status
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
