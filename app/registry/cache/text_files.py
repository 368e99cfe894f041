"""Adapters' own tokenizers, templates and generation settings, cached by content."""

from dataclasses import dataclass

from cachetools import LRUCache

from loramux.app.registry.store.records import Entry, digest_files
from loramux.app.registry.store.store import Store
from loramux.app.registry.store.version_files import read_file
from loramux.app.registry.tasks import Locks

CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class TextFiles:
    key: str  # equal keys mean equal files
    files: dict[str, bytes]


def text_key(entry: Entry) -> str | None:
    content = entry.content
    if not content or not content.text_files:
        return None
    return digest_files({name: content.files[name] for name in content.text_files})


class TextCache:
    """An LRU cache of text files, which a burst of requests reads from the store once."""

    def __init__(self, store: Store) -> None:
        self._store, self._reading = store, Locks()
        self._cached: LRUCache[str, TextFiles] = LRUCache(
            CACHE_BYTES, lambda text: min(CACHE_BYTES, sum(map(len, text.files.values())))
        )

    async def get(self, key: str, entry: Entry) -> TextFiles:
        """`key` is the entry's `text_key`."""
        assert entry.content
        async with self._reading[key]:
            if key not in self._cached:
                files = {name: await read_file(self._store, entry, name) for name in entry.content.text_files}
                self._cached[key] = TextFiles(key, files)
            return self._cached[key]
