"""Which of a source's files are taken, and how large they may be."""

from collections.abc import Iterable

from loramux.app.common.errors import Problem
from loramux.lora.adapter import AdapterRejected
from loramux.lora.peft.files import PICKLE, SAFETENSORS, adapter_files, is_whole_model

MAX_TEXT_FILE = 128 << 20  # configs and tokenizers are read whole


class NoAdapter(Problem):
    """The source is absent, or its file names are not an adapter's."""


def is_weights(name: str) -> bool:
    return name in (SAFETENSORS, PICKLE)


def choose_files(names: Iterable[str]) -> list[str]:
    try:
        return adapter_files(names)
    except AdapterRejected as error:
        raise NoAdapter("adapter_refused", str(error)) from error


def too_large(max_bytes: int) -> Problem:
    return Problem(
        "adapter_too_large",
        f"The adapter's files are over the limit of {max_bytes:,} bytes. Raise --max-adapter-bytes.",
    )


def within_limits(sizes: dict[str, int], max_bytes: int) -> list[str]:
    """Those of the chosen files to take: all but a copy of the whole model."""
    sizes = {name: size for name, size in sizes.items() if not is_whole_model(name, size)}
    if sum(sizes.values()) > max_bytes:
        raise too_large(max_bytes)
    for name, size in sizes.items():
        if size > MAX_TEXT_FILE and not is_weights(name):
            detail = f"{name} has {size:,} bytes, and a file other than weights may have {MAX_TEXT_FILE:,}. Remove it."
            raise Problem("adapter_too_large", detail)
    return list(sizes)


def not_found(source: str) -> Problem:
    return NoAdapter("source_not_found", f"The server finds nothing at {source!r}. Check it, or upload the files.")
