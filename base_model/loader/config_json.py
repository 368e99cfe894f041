"""A model's config.json as transformers parses it, which is more than JSON allows. Needs no torch."""

import json
from pathlib import Path
from typing import Any

import msgspec

from loramux.base_model.utf8 import decode_utf8


def read_config_json(folder: Path) -> dict[str, Any]:
    """Raises OSError or ValueError. transformers 4 writes Mamba's limits as a bare Infinity, and 5 as a tagged one."""
    try:
        parsed = json.loads(decode_utf8((folder / "config.json").read_bytes()), object_hook=_untagged)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return msgspec.convert(parsed, dict[str, Any])


def _untagged(fields: dict[str, Any]) -> object:
    tagged = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if tagged else fields
