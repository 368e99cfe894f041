"""The bytes that are held for clients: open requests' bodies and decoded images, and unread replies."""

from collections import Counter

from loramux.app.api.auth.callers import Caller
from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings

TENANT_SHARE = 4  # a key that is limited to prefixes may take one part in so many


class Buffers:
    def __init__(self, settings: Settings) -> None:
        self.bodies = 0
        self.unsent = 0  # as the connections last counted
        self._limit = max(settings.max_buffered_bytes, settings.max_body_bytes)
        self._share = max(self._limit // TENANT_SHARE, settings.max_body_bytes)
        self._of: Counter[Caller] = Counter()

    def most(self, caller: Caller) -> int:
        return self._limit if caller.sees_all else self._share

    def take(self, caller: Caller, size: int) -> None:
        if self._of[caller] + size > self.most(caller) or self.bodies + self.unsent + size > self._limit:
            detail = "Open requests and unread replies fill their memory (--max-buffered-bytes). Try again shortly."
            raise Problem("server_busy", detail)
        self.bodies += size
        self._of[caller] += size

    def give(self, caller: Caller, size: int) -> None:
        self.bodies -= size
        self._of[caller] -= size
