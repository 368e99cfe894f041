"""The parts of a model's JSON files that requests depend on."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")


class GenerationDefaults(Struct):
    """The fields of generation_config.json that are used."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    max_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class ModelTokens(Struct):
    """The fields of config.json that are used."""

    vocab_size: int | None = None  # absent where the text model has a config of its own, within this one
    hidden_size: int | None = None
    eos_token_id: int | list[int] | None = None


class TokenizerSettings(Struct):
    """The fields of tokenizer_config.json that are used."""

    fix_mistral_regex: bool | None = None


def read_file(path: Path, type: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=type)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path.name} cannot be read ({error})") from error
