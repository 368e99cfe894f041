"""A change that someone asks for, and the conditions on it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from loramux.app.common.errors import Problem
from loramux.app.registry.metadata import NO_EDITS, Edits
from loramux.app.registry.scope import EVERYTHING, Scope
from loramux.app.registry.store.records import Entry

IfMatch = Collection[str] | None  # ETags, versions, or "*"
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
    edits: Edits = NO_EDITS

    def check(self, head: Entry) -> None:
        if self.create_only and head.kept:
            detail = f"Adapter {self.id!r} exists already, at version {head.version}. Choose another id, or replace it."
            raise Problem("adapter_exists", detail)
        # An edit makes no version, so the version alone would let two racing edits through.
        current = {"*", head.etag} if self.edits else {"*", head.etag, str(head.version)}
        if self.if_match is None or (head.kept and not current.isdisjoint(self.if_match)):
            return
        state = f"is at version {head.version}" if head.kept else "is not registered"
        if head.revision:
            state += f' with the ETag "{head.etag}"'
        detail = f"Adapter {self.id!r} {state}, which If-Match does not name. Read it again, and decide anew."
        raise Problem("version_mismatch", detail)
