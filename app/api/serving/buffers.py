"""The bytes that are held for clients: open requests' bodies and decoded images, and unread replies."""

from collections import Counter
from dataclasses import dataclass

from loramux.app.api.auth.access import NOBODY
from loramux.app.api.auth.callers import Caller
from loramux.app.common.errors import Problem
from loramux.app.common.priority import LOW_SHARE
from loramux.app.common.settings import Settings

TENANT_SHARE = 4  # a key that is limited to prefixes may take one part in so many


@dataclass
class Peer:
    """The other end of a connection. Each of its requests has it as `scope["state"]["peer"]`."""

    caller: Caller = NOBODY  # by the last key that it sent. Its unread replies count against that key's share


class Buffers:
    """Keeps to --max-buffered-bytes, by refusing bodies."""

    def __init__(self, settings: Settings) -> None:
        self._limit = max(settings.max_buffered_bytes, settings.max_body_bytes)
        self._share = max(self._limit // TENANT_SHARE, settings.max_body_bytes)
        self._bodies = self._unsent_within_shares = 0
        self._bodies_of: Counter[Caller] = Counter()
        self._unsent_of: Counter[Caller] = Counter()
        self._low_of: Counter[Caller] = Counter()  # of the bodies, those of low priority

    @property
    def total(self) -> int:
        return self._bodies + self._unsent_of.total()

    def most(self, caller: Caller) -> int:
        return self._limit if caller.sees_all else self._share

    def count_unsent(self, unsent: Counter[Caller]) -> None:
        """Replies to requests that were let in can outgrow a share. What is past it counts against no other key."""
        self._unsent_of = unsent
        self._unsent_within_shares = sum(min(n, self.most(who) - self._bodies_of[who]) for who, n in unsent.items())

    def take(self, caller: Caller, size: int) -> None:
        own, everyones = self._bodies_of[caller] + self._unsent_of[caller], self._bodies + self._unsent_within_shares
        if own + size > self.most(caller) or everyones + size > self._limit:
            detail = "Open requests and unread replies fill their memory (--max-buffered-bytes). Try again shortly."
            raise Problem("server_busy", detail)
        self._bodies += size
        self._bodies_of[caller] += size

    def take_low(self, caller: Caller, size: int, held: int) -> None:
        """Low priorities have a share of the whole, and of each key's part. A request that has `held` all may grow."""
        for used, most in (self._low_of.total(), self._limit), (self._low_of[caller], self.most(caller)):
            if used > held and (used + size) * LOW_SHARE > most:
                detail = "Requests of low priority fill their share of --max-buffered-bytes. Try again shortly."
                raise Problem("server_busy", detail)
        self._low_of[caller] += size

    def give(self, caller: Caller, size: int, low: int = 0) -> None:
        self._low_of[caller] -= low
        self._bodies -= size
        self._bodies_of[caller] -= size
