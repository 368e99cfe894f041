"""What the store holds, as JSON. docs/store.md describes each field."""

import hashlib
from datetime import datetime

from msgspec import Struct

FORMAT = 1
MARKER = "store.json"


class Base(Struct, frozen=True):
    name: str  # for messages only
    model_type: str
    fingerprint: str


class Marker(Struct, frozen=True):
    format: int
    uid: str
    base: Base


class File(Struct, frozen=True, gc=False):
    size: int
    hash: str


class Content(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One version's files, and what the reader made of them when they were registered."""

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
    has_template: bool = False  # it came with a chat template, even if that is the base's and so is not among `files`

    def same_as(self, other: "Content | None") -> bool:
        return other is not None and (self.digest, self.has_template) == (other.digest, other.has_template)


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
    content: Content | None = None  # None once deleted


def digest_files(files: dict[str, File]) -> str:
    lines = "".join(f"{file.hash} {file.size} {name}\n" for name, file in sorted(files.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
