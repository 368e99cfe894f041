"""The one exception that becomes an HTTP error."""


class Problem(Exception):
    """A failure to report to the caller. `code` is stable; `detail` names the cause and the remedy."""

    def __init__(self, status: int, code: str, detail: str, retry_after: int = 1) -> None:
        super().__init__(status, code, detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.retry_after = retry_after  # seconds, for a 429 or a 503

    def __str__(self) -> str:
        return self.detail
