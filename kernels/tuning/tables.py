"""Reads and writes the tuning tables: JSON files beside this one, which the benchmarks' tuners fill."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

FOLDER = Path(__file__).parent
Entry = TypeVar("Entry")


@cache
def load_table(name: str, entry: type[Entry]) -> list[Entry]:
    return msgspec.json.decode((FOLDER / f"{name}.json").read_bytes(), type=list[entry])  # type: ignore[valid-type]


def save_table(name: str, entries: Iterable[object]) -> None:
    (FOLDER / f"{name}.json").write_bytes(b"[\n" + b",\n".join(map(msgspec.json.encode, entries)) + b"\n]\n")
    load_table.cache_clear()
