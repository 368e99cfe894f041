"""Adapters' own tokenizers, templates and generation settings, cached by content."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from loramux.app.registry.store.records import Entry, digest_files
from loramux.app.registry.store.store import Store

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
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: OrderedDict[str, TextFiles] = OrderedDict()
        self._bytes = 0
        self._reading = asyncio.Lock()

    async def get(self, entry: Entry) -> TextFiles | None:
        key = text_key(entry)
        if key is None or entry.content is None:
            return None
        if key not in self._cached:
            async with self._reading:  # a burst of requests reads them once
                if key not in self._cached:
                    names = entry.content.text_files
                    self._add(TextFiles(key, {name: await self._store.read_file(entry, name) for name in names}))
        self._cached.move_to_end(key)
        return self._cached[key]

    def _add(self, text: TextFiles) -> None:
        self._bytes += sum(map(len, text.files.values()))
        while self._bytes > CACHE_BYTES and self._cached:
            self._bytes -= sum(map(len, self._cached.popitem(last=False)[1].files.values()))
        self._cached[text.key] = text
