"""The routing policy: which replica a request should go to. It sees only names and counts."""

import hashlib
from collections.abc import Mapping

from loramux.app.registry.cache.residents import Tier

SPILL = 1.25  # times the mean, past which a replica is passed over
OPEN_SLACK = 8  # requests: so few more in a batch cost less than a load
RECENT_SLACK = 16
WINDOW = 256  # requests for each replica, after which what came before counts half
NEARNESS = {"device": 0, "host": 1, None: 2}


class RoutingPolicy:
    """Adapter affinity with two loads bounded: a replica's open requests, and its share of the recent ones."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = {}

    def order(self, adapter: str | None, open: Mapping[str, int], holders: Mapping[str, Tier]) -> list[str]:
        """The replicas in `open`, best first. Without holders, the order is that of a consistent hash."""
        recent = {name: self._recent.get(name, 0) for name in open}
        if adapter is None:
            return sorted(open, key=lambda name: (open[name], recent[name]))
        most_open = SPILL * sum(open.values()) / len(open) + OPEN_SLACK
        most_recent = SPILL * sum(recent.values()) / len(open) + RECENT_SLACK

        def preference(name: str) -> tuple[bool, bool, int, float, bytes]:
            tier = holders.get(name)
            spread = recent[name] if tier else 0  # holders take turns, so a hot adapter evens out the others' load
            return (open[name] > most_open, recent[name] > most_recent, NEARNESS[tier], spread, weight(adapter, name))

        return sorted(open, key=preference)

    def count(self, name: str, replicas: int) -> None:
        self._recent[name] = self._recent.get(name, 0) + 1
        if sum(self._recent.values()) >= 2 * WINDOW * replicas:
            self._recent = {name: count / 2 for name, count in self._recent.items() if count >= 1}


def weight(adapter: str, replica: str) -> bytes:
    """Rendezvous hashing: a replica that comes or goes moves only its own share of the adapters."""
    return hashlib.blake2b(f"{adapter} {replica}".encode(), digest_size=8).digest()
