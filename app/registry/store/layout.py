"""The keys of a store's objects. docs/store.md says what each holds."""

import re
from typing import NamedTuple

from loramux.app.registry.store.ids import decode_id, encode_id

LAST = "last"  # an empty ids/ID/last.N witnesses that the log has reached entry N
_ATTEMPT = re.compile(r"([0-9a-v]+)\.([1-9][0-9]*)\.([0-9]+-[0-9a-f]+)")


def log_key(id: str) -> str:
    return f"ids/{encode_id(id)}"


def entry_key(id: str, number: int) -> str:
    return f"{log_key(id)}/{number}"


def witness_key(id: str, number: int) -> str:
    return f"{log_key(id)}/{LAST}.{number}"


def pin_key(id: str, number: int) -> str:
    return f"pinned/{encode_id(id)}.{number}"


class Attempt(NamedTuple):
    """One writer's try at one entry of a log. It names a folder under files/ and a note under pending/."""

    id: str
    number: int
    writer: str  # the Unix second when it began, "-", and random hex digits

    def __str__(self) -> str:
        return f"{encode_id(self.id)}.{self.number}.{self.writer}"


def attempts(names: list[str]) -> list[Attempt]:
    """Other names are left out."""
    matches = filter(None, map(_ATTEMPT.fullmatch, names))
    return [Attempt(id, int(match[2]), match[3]) for match in matches if (id := decode_id(match[1]))]
