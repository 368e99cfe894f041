"""Which of an adapter's side files mean something other than the base's.

Trainers save the base's tokenizer again with other bytes: a pad token, truncation, a newer layout. So both are
loaded as requests load them, and the results are compared.
"""

import re
import threading
from functools import cached_property
from pathlib import Path
from queue import LifoQueue
from typing import NamedTuple

import msgspec
from cachetools import LRUCache, cachedmethod

from loramux.app.common.errors import Problem
from loramux.app.registry.sources.limits import MAX_TEXT_FILE
from loramux.app.tokenizer import templates
from loramux.app.tokenizer.cross_encoder import CrossEncoder
from loramux.app.tokenizer.group import TokenizerGroup, digest_contents
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer
from loramux.app.tokenizer.sandbox import Sandbox
from loramux.app.tokenizer.sentence_files import MODULES
from loramux.app.tokenizer.tokenizer_files import tokenizer_files
from loramux.base_model.config import ModelRejected
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.files import (
    GENERATION,
    IMAGE_PROCESSOR,
    SENTENCE_MODULES,
    TEMPLATES,
    list_folder,
    refuse_lfs_pointer,
    side_files,
)

REMEMBERED = 1024  # a fleet of adapters from one trainer has the same files, and loading a tokenizer is slow
SANDBOXES = 4  # so that one slow tokenizer does not hold up other registrations. Each starts when it is first needed
MAX_SIDE_BYTES = 2 * MAX_TEXT_FILE  # they are held in memory together


class TextChanges(NamedTuple):
    files: list[str]
    tokens: int | None = None  # how many the adapter's tokenizer has, if that differs from the base's
    has_template: bool = False  # it has the base's, which is not among the files
    tokenizer_files: tuple[str, ...] = ()  # all that it has, even if they only name a pad token
    pad_id: int | None = None  # by those
    cross_encoder: CrossEncoder | None = None  # its own


class TextComparer:
    """The comparison of adapters' tokenizer, template and generation files with the base's, with a cache."""

    def __init__(self, model_folder: Path, takes_images: bool) -> None:
        self._folder, self._takes_images = model_folder, takes_images
        self._known: LRUCache[bytes, TextChanges] = LRUCache(REMEMBERED)
        self._comparing = threading.Condition()
        self._idle: LifoQueue[Sandbox] = LifoQueue()
        for _ in range(SANDBOXES):
            self._idle.put(Sandbox())

    def compare(self, folder: Path) -> TextChanges:
        files = _read_side_files(folder)
        if not self._takes_images:
            files = {name: files[name] for name in files if not re.fullmatch(IMAGE_PROCESSOR, name)}
        return self._compare_or_refuse(files) if files else TextChanges([])

    @cached_property
    def _tokenizers(self) -> TokenizerGroup:
        try:
            return TokenizerGroup(self._folder, None)
        except ValueError as error:
            raise ModelRejected(f"The base's text files are unusable: {error}. Download the model again.") from error

    @cachedmethod(
        lambda self: self._known, key=lambda _, files: digest_contents(files), condition=lambda self: self._comparing
    )
    def _compare_or_refuse(self, files: dict[str, bytes]) -> TextChanges:
        """A thread that brings the same files as another waits for that one's result."""
        sandbox = self._idle.get()
        try:
            return self._compare(files, sandbox)
        except ValueError as error:
            raise AdapterRejected(
                f"The adapter's own text files ({', '.join(files)}) are unusable: {quote(str(error), 400)}. "
                "Save them again, or remove them to use the base's."
            ) from error
        except Problem as problem:
            if problem.code not in ("tokenizer_failed", "tokenizer_too_costly", "template_too_costly"):
                raise
            raise AdapterRejected(problem.detail) from problem
        finally:
            self._idle.put(sandbox)

    def _compare(self, files: dict[str, bytes], sandbox: Sandbox) -> TextChanges:
        base = self._tokenizers.base
        template = templates.read_templates(files, base.saved_template)
        _check_templates(files, template, base, sandbox)
        own_files = tokenizer_files(files)
        copied = all(_is_copy(self._folder / name, content) for name, content in own_files.items())
        if copied and "tokenizer.json" in own_files and "tokenizer_config.json" in own_files:  # so no need to load it
            own = self._tokenizers.load({name: files[name] for name in files.keys() - own_files.keys()}, sandbox)
        else:
            own = self._tokenizers.load(files, sandbox)

        kept: set[str] = set()
        if template is not None and template != base.saved_template:
            kept |= _matching(TEMPLATES, files) | (set() if templates.jinja_files(files) else set(own_files))
        if _tokenizes_differently(own, base, by_length=MODULES in files):
            kept |= {*own_files, *_matching(TEMPLATES, files), GENERATION}
        if own.eos_ids != base.eos_ids or _sampling(own) != _sampling(base):
            kept.add(GENERATION)
        if own.image_scaling:
            kept |= _matching(IMAGE_PROCESSOR, files)
        if MODULES in files:
            kept |= _matching(SENTENCE_MODULES, files)
        tokens = own.backend.get_vocab_size() if own.has_own_tokenizer else None
        stored = {name: files[name] for name in files if name in kept}
        has_template = template is not None and templates.read_templates(stored, base.saved_template) is None
        pad_id = own.settings.pad_id if own_files else None
        encoder = own.sentence_model if MODULES in files and isinstance(own.sentence_model, CrossEncoder) else None
        return TextChanges(list(stored), tokens, has_template, tuple(own_files), pad_id, encoder)


def _check_templates(
    files: dict[str, bytes], own: templates.Templates | None, base: ModelTokenizer, sandbox: Sandbox
) -> None:
    named = templates.by_name(own)
    for name, template in named.items():
        if not template.strip():
            raise ValueError(f"{templates.jinja_files(files).get(name, f'the chat template {name!r}')} is empty")
    if named and own != base.saved_template:
        sandbox.call(templates.LIMITS, templates.check_syntax, named)


def _tokenizes_differently(own: ModelTokenizer, base: ModelTokenizer, by_length: bool) -> bool:
    """A special token counts if a template may be given it. Only sentence-transformers cuts texts `by_length`."""
    ours, theirs = own.settings, base.settings
    text = "".join([*templates.by_name(own.chat_template).values(), "bos_token eos_token"])  # two for --chat-template
    names = {name for name in ours.special_tokens | theirs.special_tokens if name in text}
    return (
        own.has_own_tokenizer
        or any(ours.special_tokens.get(name) != theirs.special_tokens.get(name) for name in names)
        or (by_length and (ours.max_length, ours.truncation_side) != (theirs.max_length, theirs.truncation_side))
    )


def _sampling(tokenizer: ModelTokenizer) -> object:
    return msgspec.structs.replace(tokenizer.defaults, eos_token_id=None)


def _matching(pattern: str, files: dict[str, bytes]) -> set[str]:
    return {name for name in files if re.fullmatch(pattern, name)}


def _is_copy(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _read_side_files(folder: Path) -> dict[str, bytes]:
    sizes = {
        name: (folder / name).stat().st_size for name in side_files(list_folder(folder)) if (folder / name).is_file()
    }
    for name, size in sizes.items():
        if size > MAX_TEXT_FILE:
            raise AdapterRejected(f"{name} is larger than the limit of {MAX_TEXT_FILE >> 20} MiB. Remove it.")
    if sum(sizes.values()) > MAX_SIDE_BYTES:
        raise AdapterRejected(
            f"The adapter's tokenizer, template and module files are over {MAX_SIDE_BYTES >> 20} MiB together. "
            "Remove those that it does not use."
        )
    files = {name: (folder / name).read_bytes() for name in sizes}
    for name, content in files.items():
        refuse_lfs_pointer(name, content)
    return files
