"""Which of an adapter's tokenizer, template and generation files mean something other than the base's.

Trainers save the base's tokenizer again with other bytes: a pad token, truncation, a newer layout. So both are
loaded as requests load them, and the results are compared.
"""

import codecs
import hashlib
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from loramux.app.errors import Problem
from loramux.app.recent import Recent
from loramux.app.registry.limits import MAX_TEXT_FILE
from loramux.app.text.codec import Chat, Codec
from loramux.app.text.codecs import Codecs
from loramux.app.text.renderer import render
from loramux.base_model.config import ModelRejected
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.files import GENERATION, TEMPLATE, TEXT_FILES, TOKENIZER_FILES, refuse_lfs_pointer

REMEMBERED = 1024  # a fleet of adapters from one trainer has the same files, and loading a tokenizer is slow
PROBE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
NO_CLOCK = {"strftime_now": str}  # the base's probe is rendered once, and an adapter's on any later day


class TextChanges(NamedTuple):
    files: list[str]
    tokens: int | None  # how many the adapter's tokenizer has, if that differs from the base's


class _Meaning(NamedTuple):
    tokenizer: bytes  # a digest of its whole pipeline
    eos_ids: set[int]
    template: object
    probe: str | None  # shows the special tokens that the template is given
    defaults: object


class TextComparer:
    def __init__(self, model_folder: Path) -> None:
        self._folder = model_folder
        self._known: Recent[bytes, TextChanges] = Recent(REMEMBERED)
        self._loading = threading.Lock()

    def compare(self, folder: Path) -> TextChanges:
        files = {name: _read(folder / name) for name in TEXT_FILES if (folder / name).is_file()}
        if all((self._folder / name).is_file() and _read(self._folder / name) == files[name] for name in files):
            return TextChanges([], None)
        key = hashlib.sha256(msgspec.msgpack.encode(files)).digest()
        if (changes := self._known.get(key)) is None:
            with self._loading:
                changes = self._known.keep(key, self._known.get(key) or self._load_and_compare(files))
        return changes

    @cached_property
    def _base(self) -> tuple[Codecs, _Meaning]:
        try:
            loader = Codecs(self._folder, None)
        except ValueError as error:
            raise ModelRejected(f"The base's text files are unusable: {error}. Download the model again.") from error
        return loader, _meaning(loader.base, loader.base)

    def _load_and_compare(self, files: dict[str, bytes]) -> TextChanges:
        loader, base = self._base
        try:
            codec = loader.load(files)
        except (ValueError, RecursionError) as error:
            raise AdapterRejected(
                f"The adapter's own text files ({', '.join(files)}) are unusable: {quote(str(error), 400)}. "
                "Save them again, or remove them to use the base's."
            ) from error
        own = _meaning(codec, loader.base)
        kept: set[str] = set()
        if (own.template, own.probe) != (base.template, base.probe):
            kept |= {TEMPLATE, *TOKENIZER_FILES}  # its settings hold the special tokens, and perhaps the template
        if own.tokenizer != base.tokenizer or own.eos_ids != base.eos_ids:
            kept |= {TEMPLATE, GENERATION, *TOKENIZER_FILES}
        if own.defaults != base.defaults:
            kept.add(GENERATION)
        tokens = None if own.tokenizer == base.tokenizer else codec.tokenizer.get_vocab_size()
        return TextChanges([name for name in files if name in kept], tokens)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_FILE + 1)
    refuse_lfs_pointer(path.name, data)
    if len(data) > MAX_TEXT_FILE:
        raise AdapterRejected(f"{path.name} is larger than the limit of {MAX_TEXT_FILE >> 20} MiB. Remove it.")
    return data.removeprefix(codecs.BOM_UTF8)


def _meaning(codec: Codec, base: Codec) -> _Meaning:
    probe = None
    if codec.chat_template == base.chat_template:  # another differs already, and might never end
        with suppress(Problem):  # there is no template, or it wants other messages
            probe = render(codec.template_job(Chat(PROBE, template_kwargs=NO_CLOCK)))
    return _Meaning(
        hashlib.sha256(codec.tokenizer.to_str().encode()).digest(),
        codec.eos_ids,
        codec.chat_template,
        probe,
        msgspec.structs.replace(codec.defaults, eos_token_id=None),
    )
