"""Reads and writes the tuning tables: JSON files in a folder for each architecture, which the benchmarks' tuners fill.

A card whose architecture has no table gets its settings by rule.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

FOLDER = Path(__file__).parent
SHIPPED = "sm_90"  # its tables are part of the package, so a missing one is a broken installation
Entry = TypeVar("Entry")


@cache
def load_table(architecture: str, name: str, entry: type[Entry]) -> list[Entry]:
    path = FOLDER / architecture / f"{name}.json"
    if architecture != SHIPPED and not path.exists():
        return []
    return msgspec.json.decode(path.read_bytes(), type=list[entry])  # type: ignore[valid-type]


def save_table(architecture: str, name: str, entries: Iterable[object]) -> None:
    path = FOLDER / architecture / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"[\n" + b",\n".join(map(msgspec.json.encode, entries)) + b"\n]\n")
    load_table.cache_clear()
