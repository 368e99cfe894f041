"""The base model's tokenizer, and those of adapters that bring text files of their own."""

import asyncio
import hashlib
import threading
from functools import partial
from pathlib import Path

import msgspec
from cachetools import LRUCache, cachedmethod

from loramux.app.common.errors import Problem
from loramux.app.tokenizer.adapter_tokenizer import AdapterTokenizer
from loramux.app.tokenizer.encoding import KEPT, TokenizerSettings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer, temporary_files_failed
from loramux.app.tokenizer.own_tokenizer import BaseTokenizer, OwnTokenizer, load_own_tokenizer
from loramux.app.tokenizer.sandbox import Sandbox
from loramux.app.tokenizer.tokenizer_files import tokenizer_files

KEPT_ADAPTERS = 32  # adapters with equal files share one, and those with equal tokenizer files share a tokenizer


class TokenizerGroup:
    """The base's tokenizer, and an LRU cache of adapters'."""

    def __init__(self, model_folder: Path, chat_template: str | None) -> None:
        """Raises ValueError if the base's files cannot be used."""
        try:
            self.base = ModelTokenizer(model_folder, chat_template)
        except OSError as error:
            raise ValueError(f"its tokenizer cannot be copied to a temporary folder ({error})") from error
        self.base.defaults.check()
        self._own: LRUCache[tuple[str, bool, Sandbox], asyncio.Task[ModelTokenizer]] = LRUCache(KEPT_ADAPTERS)
        self._tokenizers: LRUCache[bytes, tuple[OwnTokenizer | None, TokenizerSettings]] = LRUCache(KEPT)
        self._lock = threading.Lock()  # for the last, which threads share
        self._base_tokenizer = BaseTokenizer.of(self.base.backend)  # now, as it would pause a serving process

    async def of_adapter(
        self, key: str, files: dict[str, bytes], has_template: bool, sandbox: Sandbox
    ) -> ModelTokenizer:
        """Equal keys mean equal files. With `has_template`, the adapter was saved with the base's template."""
        has_template = has_template and self.base.chat_template != self.base.saved_template
        if not files and not has_template:
            return self.base
        name = key, has_template, sandbox
        if name not in self._own:
            self._own[name] = asyncio.create_task(self._load_or_forget(name, files))
        return await asyncio.shield(self._own[name])

    async def _load_or_forget(self, name: tuple[str, bool, Sandbox], files: dict[str, bytes]) -> ModelTokenizer:
        """No failure is kept, even if the requests that waited for it have gone."""
        _, has_template, sandbox = name
        load = partial(self.load, files, sandbox, has_template)
        try:
            own = await (sandbox.run(load) if tokenizer_files(files) else asyncio.to_thread(load))
        except Exception as error:
            self._own.pop(name, None)
            if isinstance(error, OSError):
                raise temporary_files_failed(error) from error
            if not isinstance(error, ValueError):
                raise
            raise Problem(
                "adapter_refused",
                f"The adapter's own text files are unusable: {error}. Save them again or remove them, and register it "
                "again.",
            ) from None
        return own

    def load(self, files: dict[str, bytes], sandbox: Sandbox, has_template: bool = False) -> ModelTokenizer:
        """What the files leave out is the base's. Raises ValueError or Problem."""
        pipeline = tokenizer_files(files)
        own, settings = self._load_own(pipeline, sandbox) if pipeline else (None, self.base.settings)
        tokenizer = AdapterTokenizer(self.base, files, has_template, own, settings, sandbox)
        tokenizer.defaults.check()
        return tokenizer

    @cachedmethod(lambda s: s._tokenizers, lambda _, files, sandbox: digest_contents(files), lambda s: s._lock)
    def _load_own(self, files: dict[str, bytes], sandbox: Sandbox) -> tuple[OwnTokenizer | None, TokenizerSettings]:
        return load_own_tokenizer(sandbox, self.base.folder, files, self._base_tokenizer)


def digest_contents(files: dict[str, bytes]) -> bytes:
    hashes = sorted((name, hashlib.sha256(content).digest()) for name, content in files.items())
    return hashlib.sha256(msgspec.msgpack.encode(hashes)).digest()
