"""Which version a request gets from a tag that is split."""

import hashlib
import math
import secrets
from typing import NamedTuple

from loramux.app.registry.store.records import Weights


class Draw(NamedTuple):
    """The version that one request got from a split."""

    id: str
    tag: str
    among: tuple[int, ...]
    version: int


def choose_version(id: str, weights: Weights, user: str) -> int:
    """Weighted rendezvous hashing: it needs no state, and no user moves between two versions whose ratio stays.

    Each version waits a time that is exponentially distributed, with its weight as the rate, and the first one wins.
    Replicas of different releases must agree, so docs/releasing.md fixes the hash.
    """
    seed = hashlib.sha256(f"{id} {user}".encode()).digest()

    def speed(version: int) -> float:
        bits = int.from_bytes(hashlib.sha256(b"%b%d" % (seed, version)).digest()[:6])
        return weights[version] / -math.log((bits + 0.5) / 2**48)

    return max((version for version in weights if weights[version]), key=speed)


class Draws:
    """The draws of one HTTP request. Without a user, it is a user of its own."""

    def __init__(self, user: str | None = None) -> None:
        self.made: dict[str, Draw] = {}  # by ID@TAG
        self._user = user

    def choose(self, id: str, tag: str, weights: Weights) -> int:
        if len(weights) == 1:
            return next(iter(weights))
        self._user = self._user or secrets.token_hex(16)
        version = choose_version(id, weights, self._user)
        self.made[f"{id}@{tag}"] = Draw(id, tag, tuple(weights), version)
        return version
