"""Adapters as the admin routes show them."""

from datetime import datetime

from msgspec import UNSET, Struct, UnsetType, convert
from msgspec.structs import asdict

from loramux.app.common.heads import Head
from loramux.app.registry.cache.residency import Residency
from loramux.app.registry.cache.residents import Tier
from loramux.app.registry.store.records import Entry, Tagged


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
    tags: dict[str, Tagged]
    labels: dict[str, str]
    etag: str  # for If-Match
    head: Head | None = None  # with which it scores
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


def record_of(head: Entry, entry: Entry | None = None, tier: Tier | UnsetType | None = UNSET) -> AdapterRecord:
    """Of the version that `entry` holds, or else of the current one."""
    entry = entry or head
    assert entry.content
    own = {"version": entry.version, "pinned": entry.version in head.pinned}
    shared = {"id": head.id, "tags": head.tags, "labels": head.labels, "etag": head.etag}
    record = convert(asdict(entry.content) | own | shared, AdapterRecord)
    record.tier = tier
    return record


def version_of(entry: Entry) -> Version:
    assert entry.content
    return convert(asdict(entry.content) | {"version": entry.version}, Version)
