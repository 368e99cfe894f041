"""Which base a store belongs to, told from the checkpoint itself and without torch.

The fingerprint covers the model's shape and the signs of some rows of its embedding. Quantizers leave the
embedding alone and casts keep signs, so every serving of one base agrees, while another training run does not.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from platformdirs import user_data_path

from loramux.app.errors import Problem
from loramux.app.registry.records import Base
from loramux.base_model.sites import EMBEDDING, decoder_name

ROWS = 64
MAX_HEADER = 100_000_000  # safetensors' own limit
SHAPE = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
_TOP_BIT = bytes(byte >> 7 for byte in range(256))


def identify_base(folder: Path, name: str) -> Base:
    try:
        config = msgspec.json.decode((folder / "config.json").read_text("utf-8-sig"), type=dict[str, Any])
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                signs = _embedding_signs(file)
            if signs is not None:
                shape = msgspec.json.encode([(config.get("text_config") or config).get(field) for field in SHAPE])
                return Base(name, config["model_type"], hashlib.sha256(shape + signs).hexdigest()[:32])
        cause = f"no safetensors file holds {EMBEDDING}.weight"
    except (OSError, ValueError, KeyError) as error:
        cause = str(error)
    raise Problem(
        422, "model_refused", f"Cannot read the model in {folder}: {cause}. Name a folder that transformers saved."
    )


def _embedding_signs(file: BinaryIO) -> bytes | None:
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER:
        raise ValueError(f"{file.name} is not a safetensors file (a Git LFS pointer, perhaps)")
    header = msgspec.json.decode(file.read(length), type=dict[str, Any])
    tensor = next((entry for name, entry in header.items() if decoder_name(name) == f"{EMBEDDING}.weight"), None)
    if tensor is None:
        return None
    (rows, width), (start, end) = tensor["shape"], tensor["data_offsets"]
    row_bytes = (end - start) // rows
    item = row_bytes // width
    sample = [
        os.pread(file.fileno(), row_bytes, 8 + length + start + n * rows // ROWS * row_bytes) for n in range(ROWS)
    ]
    return b"".join(sample)[item - 1 :: item].translate(_TOP_BIT)  # little-endian: the sign tops the last byte


def default_store(base: Base) -> str:
    return str(user_data_path("loramux") / "stores" / f"{base.model_type}-{base.fingerprint[:16]}")
