"""A change that someone asks for, and the conditions on it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from loramux.app.common.errors import Problem
from loramux.app.registry.scope import EVERYTHING, Scope
from loramux.app.registry.store.records import Entry

IfMatch = Collection[str] | None  # versions, or "*"
Origin = Literal["put", "load", "flag", "fallback"]  # a PUT, another server's load route, --adapter, --adapter-fallback


@dataclass
class Change:
    """What a caller asks of one id, besides its new files."""

    id: str
    pinned: bool | None = None  # None leaves it as it is
    if_match: IfMatch = None
    scope: Scope = EVERYTHING  # whose quota it counts against
    create_only: bool = False
    origin: Origin = "put"
    has_template: bool = False  # as in `Content`, for a rollback: the stored files no longer show it

    def check(self, head: Entry) -> None:
        if self.create_only and head.kept:
            detail = f"Adapter {self.id!r} exists already, at version {head.version}. Choose another id, or replace it."
            raise Problem("adapter_exists", detail)
        if self.if_match is None or (head.kept and ("*" in self.if_match or str(head.version) in self.if_match)):
            return
        state = f"is at version {head.version}" if head.kept else "is not registered"
        detail = f"Adapter {self.id!r} {state}, which If-Match does not name. Read it again, and decide anew."
        raise Problem("version_mismatch", detail)
