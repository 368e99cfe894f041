"""A change that someone asks for, the conditions on it, and how an id's state is put into words."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from loramux.app.common.errors import Problem
from loramux.app.registry.scope import EVERYTHING, Scope
from loramux.app.registry.store.records import Entry

IfMatch = Collection[str] | None  # versions, or "*"
Origin = Literal["put", "load", "flag", "fallback"]  # a PUT, another server's load route, --adapter, --adapter-fallback


@dataclass
class Change:
    id: str
    pinned: bool | None = None  # None leaves it as it is
    if_match: IfMatch = None
    scope: Scope = EVERYTHING  # whose quota it counts against
    create_only: bool = False
    origin: Origin = "put"

    def check(self, head: Entry) -> None:
        if self.create_only and head.kept:
            detail = f"Adapter {self.id!r} exists already, at version {head.version}. Choose another id, or replace it."
            raise Problem("adapter_exists", detail)
        if self.if_match is None or (head.kept and ("*" in self.if_match or str(head.version) in self.if_match)):
            return
        state = f"is at version {head.version}" if head.kept else "is not registered"
        detail = f"Adapter {self.id!r} {state}, which If-Match does not name. Read it again, and decide anew."
        raise Problem("version_mismatch", detail)


def unknown_adapter(head: Entry) -> Problem:
    detail = f"No adapter {head.id!r} is registered. PUT /admin/adapters/{head.id} adds it."
    if head.kept:
        detail = (
            f"Adapter {head.id!r} was unloaded, and keeps {spell_versions(head.kept)}. "
            f'PUT {{"version": {head.kept[-1]}}} to /admin/adapters/{head.id} serves it again.'
        )
    return Problem("adapter_not_found", detail)


def spell_versions(versions: Sequence[int]) -> str:
    """Such as "versions 1, 4 to 6"."""
    runs = ([version for _, version in run] for _, run in groupby(enumerate(versions), lambda pair: pair[1] - pair[0]))
    spelled = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"versions {spelled}" if len(versions) > 1 else f"version {spelled}"
