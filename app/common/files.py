"""Reading a model's or an adapter's small files. A failure is a ValueError that names the file."""

import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from loramux.base_model.loader.config_json import read_config_json
from loramux.base_model.utf8 import decode_utf8
from loramux.lora.peft.files import VOCABULARY, list_folder, side_files

T = TypeVar("T")


class ModelTokens(Struct):
    """The fields of config.json that are used."""

    vocab_size: int | None = None  # absent where the text model has a config of its own, within this one
    hidden_size: int | None = None
    eos_token_id: int | list[int] | None = None


def resolve_folder(folder: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(folder)))  # Path's own methods raise on ~nobody and on link loops


def text_of(name: str, content: bytes) -> str:
    try:
        return decode_utf8(content)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 ({error})") from error


def decode_file(name: str, content: bytes, type: type[T]) -> T:
    text = text_of(name, content)
    try:
        return msgspec.json.decode(text, type=type)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be read ({error})") from error


def read_file(path: Path, type: type[T]) -> T:
    return decode_file(path.name, _read(path), type)


def read_model_config(folder: Path, type: type[T]) -> T:
    try:
        return msgspec.convert(read_config_json(folder), type)
    except (OSError, ValueError) as error:
        raise ValueError(f"config.json cannot be read ({error})") from error


def read_side_files(folder: Path) -> dict[str, bytes]:
    """A base model's, less its vocabulary, which is large."""
    names = side_files(list_folder(folder))
    return {name: _read(folder / name) for name in names if not re.fullmatch(VOCABULARY, name)}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read ({error})") from error
