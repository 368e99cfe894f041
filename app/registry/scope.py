"""The part of the registry, and of the server's files, that is open to one caller."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from loramux.app.common.errors import Problem


@dataclass(frozen=True, eq=False, kw_only=True)
class Scope:
    """What one key may see and do."""

    prefixes: tuple[str, ...] = ("",)  # of the ids that exist for it
    roots: tuple[str, ...] | None = None  # where its sources may lie. None: under --adapter-root, or on the hub
    pin: bool = True
    max_store_bytes: int | None = None  # None: the default quota, or none for a scope that sees all

    @property
    def sees_all(self) -> bool:
        return "" in self.prefixes

    def sees(self, reference: str) -> bool:
        return reference.startswith(self.prefixes)

    def within(self, prefix: str) -> list[str]:
        """The prefixes of the ids that it sees and that start with `prefix`: in order, and none inside another."""
        if self.sees(prefix):
            return [prefix]
        found: list[str] = []
        for own in sorted(self.prefixes):
            if own.startswith(prefix) and not (found and own.startswith(found[-1])):
                found.append(own)
        return found

    def own_folder(self, id: str) -> str:
        """Of the folders on the way to an id that it sees, the first that holds only such ids."""
        return next(filter(self.sees, accumulate(f"{part}/" for part in id.split("/"))))

    def check_pin(self, pinned: bool | None) -> None:
        if pinned and not self.pin:
            detail = "This key may not pin, as that takes memory from all. Leave out `pinned`, or ask the operator."
            raise Problem("forbidden", detail)


EVERYTHING = Scope()


class Owners:
    """The prefixes of all keys, which divide the ids among tenants."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        self._prefixes = set(prefixes)
        self._lengths = sorted(set(map(len, self._prefixes)), reverse=True)

    def of(self, id: str) -> str:
        """The longest that covers the id, or "". Ids with the same one exist for the same keys."""
        return next((id[:length] for length in self._lengths if id[:length] in self._prefixes), "")
