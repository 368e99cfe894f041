"""Who sends a request: what a key may use and change, and how much."""

import hashlib
import os
from dataclasses import dataclass, field

from loramux.app.common.keys import Key
from loramux.app.common.priority import NORMAL
from loramux.app.registry.scope import Scope


@dataclass(frozen=True, eq=False)
class Caller(Scope):
    """One for each key. It does not hold the key, so it is safe to log.

    Callers of one name are equal, so that what is kept for a key outlasts a change of its value or its limits.
    """

    name: str
    role: str = "generate"
    tenant: str = ""  # callers of one tenant share cached prefixes
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_sequences: int | None = None
    highest_priority: int = field(default=NORMAL, kw_only=True)
    digest: bytes = field(default=b"", repr=False, kw_only=True)  # of its key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Caller) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def admin(self) -> bool:
        return self.role == "admin"

    @property
    def operator(self) -> bool:
        """Whether it may act on the whole server."""
        return self.admin and self.sees_all

    def cache_salt(self, own: str | None) -> str:
        """No tenant has a colon in its name, so no salt of its own leads a caller into another's cache."""
        return f"{self.tenant}:{own or ''}"


def caller_of(name: str, key: Key) -> Caller:
    prefixes = key.prefixes or ()
    sees_all = "" in prefixes
    return Caller(
        name,
        key.role,
        name if key.tenant is None else key.tenant,
        key.requests_per_minute,
        key.tokens_per_minute,
        key.max_sequences,
        prefixes=prefixes,
        roots=() if key.roots is None and not sees_all else key.roots,
        pin=sees_all if key.pin is None else key.pin,
        max_store_bytes=key.max_store_bytes,
        highest_priority=key.highest_priority,
        digest=hashed(os.fsencode(key.key)),
    )


def hashed(key: bytes) -> bytes:
    """Looking up a hash takes a time that tells nothing of any key."""
    return hashlib.sha256(key).digest()
