"""Who sends a request: what a key may use and change, and how much."""

from dataclasses import dataclass
from typing import Any

from litestar.connection import ASGIConnection


@dataclass(frozen=True, eq=False)
class Caller:
    """One for each key. It does not hold the key, so it is safe to log."""

    name: str
    admin: bool = False  # may change adapters
    prefixes: tuple[str, ...] = ("",)  # of the ids that exist for it
    tenant: str = ""  # callers of one tenant share cached prefixes

    @property
    def sees_all(self) -> bool:
        return "" in self.prefixes

    def sees(self, reference: str) -> bool:
        return reference.startswith(self.prefixes)

    def cache_salt(self, own: str | None) -> str:
        """No tenant has a colon in its name, so no salt of its own leads a caller into another's cache."""
        return f"{self.tenant}:{own or ''}"


def caller(connection: ASGIConnection[Any, Any, Any, Any]) -> Caller:
    """The guard has put it there."""
    found: Caller = connection.scope["state"]["caller"]
    return found
