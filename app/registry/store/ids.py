"""Adapter ids: what users may type, and how the store spells them."""

import re
from base64 import b32hexdecode, b32hexencode
from threading import Lock

from cachetools import LRUCache, cached

from loramux.app.common.errors import Problem

MAX_ID = 128
_PART = r"[A-Za-z0-9][A-Za-z0-9._:-]*"
_ID = re.compile(f"{_PART}(?:/{_PART})*")
_VERSION = re.compile(r"[1-9][0-9]{0,17}")
_TAG = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,63}")
_TAG_RULE = "A tag is up to 64 letters, digits, '.', '_' and '-', and starts with a letter."


def check_id(id: str) -> str:
    if len(id) > MAX_ID or not _ID.fullmatch(id):
        if _ID.fullmatch(bare := id.partition("@")[0]) and len(bare) <= MAX_ID:
            detail = f"This applies to a whole adapter, and takes no @VERSION or @TAG. Name {bare!r} alone."
            raise Problem("invalid_adapter_id", detail)
        raise Problem(
            "invalid_adapter_id",
            f"{id[: 2 * MAX_ID]!r} is not an adapter id. An id is up to {MAX_ID} characters: parts of letters, "
            "digits, '.', '_', ':' and '-', each starting with a letter or digit, joined by '/'.",
        )
    return id


def check_tag(tag: str) -> str:
    if not _TAG.fullmatch(tag):
        raise Problem("invalid_tag", f"{tag[:80]!r} is not a tag. {_TAG_RULE}")
    return tag


def parse_reference(reference: str) -> tuple[str, int | str | None]:
    """Split ID, ID@VERSION or ID@TAG."""
    id, at, version = reference.partition("@")
    check_id(id)
    if _TAG.fullmatch(version):
        return id, version
    if at and not _VERSION.fullmatch(version):
        detail = f"{version[:80]!r} is not a version or a tag of {id!r}. Versions count up from 1. {_TAG_RULE}"
        raise Problem("invalid_adapter_id", detail)
    return id, int(version) if at else None


@cached(LRUCache(4096), lock=Lock())
def encode_id(id: str) -> str:
    """One file name that sorts as the id does, whether or not the file system tells case apart."""
    return b32hexencode(id.encode()).rstrip(b"=").lower().decode()


def decode_id(name: str) -> str | None:
    """None for a name that we did not write, such as .DS_Store."""
    try:
        return b32hexdecode(name + "=" * (-len(name) % 8), casefold=True).decode() or None
    except ValueError:
        return None
