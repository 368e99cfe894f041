"""Adapters as the admin routes show them."""

from datetime import datetime

from msgspec import UNSET, Struct, UnsetType

from loramux.app.registry.cache.residency import Residency
from loramux.app.registry.cache.residents import Tier
from loramux.app.registry.store.records import Entry


class AdapterRecord(Struct, kw_only=True):
    id: str
    version: int
    digest: str
    rank: int
    modules: list[str]
    bytes: int
    pinned: bool
    trained_on: str | None
    warnings: list[str]
    source: str
    created: datetime
    tier: Tier | UnsetType | None = UNSET  # the fastest that holds it on this replica; not in a PUT's reply
    unchanged: bool | UnsetType = UNSET  # in the reply to a PUT of content: that was current already


class AdapterDetail(AdapterRecord, kw_only=True):
    versions: list["Version"]
    residency: list[Residency] | UnsetType = UNSET


class Version(Struct):
    version: int
    digest: str
    rank: int
    bytes: int
    source: str
    created: datetime


class Unloaded(Struct):
    """An id that is not served, but keeps versions that a PUT can bring back."""

    id: str
    version: int  # the latest one given out
    versions: list[int]


class AdapterPage(Struct, omit_defaults=True):
    adapters: list[AdapterRecord]
    next: str | None
    damaged: list[str] = []  # ids on this page whose record cannot be read
    unloaded: list[Unloaded] = []


def record_of(entry: Entry, pinned: bool, tier: Tier | UnsetType | None = UNSET) -> AdapterRecord:
    content = entry.content
    assert content
    return AdapterRecord(
        id=entry.id,
        version=entry.version,
        digest=content.digest,
        rank=content.rank,
        modules=content.modules,
        bytes=content.bytes,
        pinned=pinned,
        trained_on=content.trained_on,
        warnings=list(content.warnings),
        source=content.source,
        created=content.created,
        tier=tier,
    )


def version_of(entry: Entry) -> Version:
    content = entry.content
    assert content
    return Version(entry.version, content.digest, content.rank, content.bytes, content.source, content.created)
