"""What the store holds, as JSON, and the error for what it has lost. docs/store.md describes each field."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from loramux.app.common.errors import Problem
from loramux.app.common.heads import Head

FORMAT = 2  # the latest. A store stays in format 1 until it holds an entry that needs this one
MARKER = "store.json"
PINNED_TAGGED = 8  # versions that a pin holds beside the current one. Keys that may not pin can set tags
_SEAL = re.compile(rb',"crc":"([0-9a-f]{8})"}\s*\Z')
_UNSEALED_FIELDS = {"id", "number", "writer", "time", "version", "oldest", "pinned_at", "folder", "content"}
_FORMAT_1_FIELDS = _UNSEALED_FIELDS | {"versions", "from_flag"}
_FORMAT_1_TEXT_FILE = re.compile(
    r"(added_tokens|generation_config|special_tokens_map|tokenizer|tokenizer_config|vocab)\.json|"
    r"chat_template\.jinja|merges\.txt|tokenizer\.model"
)
_WRAPPED = b'{"format":'
_NOTICE = "format 2. It is not damaged, so do not delete it: upgrade this server"
T = TypeVar("T")

Weights = dict[int, int | float]  # by version
Tagged = int | Weights  # what a tag names: a version, or a split


class Base(Struct, frozen=True):
    name: str  # for messages only
    model_type: str
    fingerprint: str


class Marker(Struct, frozen=True, omit_defaults=True):
    format: int
    uid: str
    base: Base
    unfinished: bool = False  # a backup is still being written here


class File(Struct, frozen=True, gc=False):
    size: int
    hash: str


class Content(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One version's files, and what the packer made of them when they were registered."""

    digest: str
    files: dict[str, File]
    source: str
    created: datetime
    rank: int
    modules: list[str]
    bytes: int
    vocab_size: int
    trained_on: str | None
    warnings: list[str]
    invocation_tokens: list[int] | None
    text_files: list[str]
    has_template: bool = False  # it came with the base's own chat template, which is not among `files`
    head: Head | None = None

    @property
    def format(self) -> int:
        """2 if a server of format 1 would serve it without all that it has."""
        return 1 if self.head is None and all(map(_FORMAT_1_TEXT_FILE.fullmatch, self.text_files)) else 2

    def same_as(self, other: "Content | None") -> bool:
        return other is not None and (self.digest, self.has_template) == (other.digest, other.has_template)


class Kept(Struct, frozen=True, array_like=True, gc=False):
    """A version that an id keeps."""

    version: int
    size: int  # of its files
    loaded: bool  # it came only by vLLM's or SGLang's load route, so it goes with an unload


class Entry(Struct, frozen=True, kw_only=True, gc=False):
    """The whole state of an id after one change. An id that was never written has entry 0, which is not stored."""

    id: str
    number: int = 0
    writer: str = ""
    time: float = 0.0
    version: int = 0  # the latest one given out
    oldest: int = 1  # versions below it are retired
    pinned_at: int = 0  # the number of the entry that pinned the id, or 0
    folder: str | None = None
    content: Content | None = None  # None once deleted or unloaded
    versions: tuple[Kept, ...] | None = None  # None in older entries, which keep all from `oldest` on
    from_flag: tuple[str, ...] = ()  # the digests that --adapter has ever registered
    tags: dict[str, Tagged] = {}
    labels: dict[str, str] = {}
    revision: int = 0  # the changes of tags and labels since `version` was made
    spared: tuple[int, ...] = ()  # versions that only a tag kept when `version` was made

    @property
    def format(self) -> int:
        """2 if a server of format 1 would misread it. That knows no tags, and serves all versions from `oldest` on."""
        has_gaps = len(self.kept) != self.version + 1 - self.oldest
        if self.tags or self.labels or self.revision or self.spared or has_gaps or (self.kept and not self.content):
            return 2
        return self.content.format if self.content else 1

    @property
    def etag(self) -> str:
        return f"{self.version}.{self.revision}" if self.revision else str(self.version)

    @property
    def tagged(self) -> set[int]:
        return {version for target in self.tags.values() for version in weights_of(target)}

    @property
    def pinned(self) -> list[int]:
        """The versions that its pin holds: the current one, and then the newest that tags name."""
        tagged = sorted(self.tagged - {self.version}, reverse=True)
        return [self.version, *tagged[:PINNED_TAGGED]] if self.pinned_at else []

    @property
    def kept(self) -> Sequence[int]:
        if self.versions is None:
            return range(self.oldest, self.version + 1)
        return [kept.version for kept in self.versions]

    @property
    def files(self) -> dict[str, File]:
        return self.content.files if self.content else {}

    def keeping(self, versions: Sequence[Kept]) -> "Entry":
        oldest = versions[0].version if versions else self.version + 1
        spared = tuple(kept.version for kept in versions if kept.version in self.spared)
        return msgspec.structs.replace(self, versions=tuple(versions), oldest=oldest, spared=spared)


class WrappedEntry(Struct):
    """An entry of format 2, as it is stored.

    A server of format 1 that is running already never reads the marker again. It finds `id` to be another's, so it
    neither serves nor continues the log, and its error quotes the notice there.
    """

    format: Literal[2]
    id: str
    entry: Entry


class Damage(Problem):
    """Something of one id's is missing from the store, or is not what was written."""

    def __init__(self, location: str, id: str, cause: str, entry: int = 0, folder: str | None = None) -> None:
        remedy = "register the same files again" if folder else "delete the adapter and register it again"
        detail = f"Adapter {id!r} is damaged in the store at {location}: {cause}."
        super().__init__("store_damaged", f"{detail} Restore that from a backup, or {remedy}.")
        self.id, self.cause = id, cause
        self.entry = entry  # its number, if it is an entry of the log that cannot be read
        self.folder = folder  # if it is a version's files


def seal(record: Struct | dict[str, Any]) -> bytes:
    """As JSON whose last field is the checksum of the bytes before it."""
    body = msgspec.json.encode(record)[:-1]
    return b'%b,"crc":"%08x"}' % (body, zlib.crc32(body))


def unseal(data: bytes, type: type[T]) -> T:
    """Raises ValueError."""
    found = _SEAL.search(data)
    if not found or int(found[1], 16) != zlib.crc32(data[: found.start()]):
        raise ValueError("it does not match its checksum")
    return msgspec.json.decode(data, type=type)


def encode_entry(entry: Entry) -> bytes:
    if entry.format == 2:
        return seal(WrappedEntry(2, _NOTICE, entry))
    return seal({name: value for name, value in msgspec.structs.asdict(entry).items() if name in _FORMAT_1_FIELDS})


def decode_entry(data: bytes) -> Entry:
    """Raises ValueError. Older entries have no checksum, and only their digest vouches for them."""
    if data.startswith(_WRAPPED):
        return unseal(data, WrappedEntry).entry
    if _SEAL.search(data) or msgspec.json.decode(data, type=dict[str, Any]).keys() != _UNSEALED_FIELDS:
        return unseal(data, Entry)
    entry = msgspec.json.decode(data, type=Entry)
    if entry.content and entry.content.digest != digest_files(entry.content.files):
        raise ValueError("its digest is not that of its files")
    return entry


def weights_of(target: Tagged) -> Weights:
    return {target: 1} if isinstance(target, int) else target


def size_of(files: dict[str, File]) -> int:
    return sum(file.size for file in files.values())


def digest_files(files: dict[str, File]) -> str:
    lines = "".join(f"{file.hash} {file.size} {name}\n" for name, file in sorted(files.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
