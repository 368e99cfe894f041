"""Which base a store belongs to, told from the checkpoint itself and without torch.

The fingerprint covers the model's shape and the signs of some rows of its embedding. Quantizers leave the
embedding alone and casts keep signs, so every serving of one base agrees, while another training run does not.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE, SAFETENSORS_SINGLE_FILE
from platformdirs import user_data_path

from loramux.app.errors import Problem
from loramux.app.registry.records import Base
from loramux.app.text.files import read_file
from loramux.base_model.config import ModelRejected, read_config
from loramux.base_model.sites import EMBEDDING, decoder_name

ROWS = 64
MAX_HEADER = 100_000_000  # safetensors' own limit
_TOP_BIT = bytes(byte >> 7 for byte in range(256))


def identify_base(folder: Path, name: str) -> Base:
    try:
        config = read_config(folder)  # with its defaults, which one copy of a model leaves out and another spells out
        with _embedding_file(folder).open("rb") as file:
            signs = _embedding_signs(file)
    except ModelRejected as error:
        raise Problem(422, "model_refused", str(error)) from error
    except (OSError, ValueError, KeyError) as error:
        detail = f"Cannot read the model in {folder}: {error}. Name a folder that transformers saved."
        raise Problem(422, "model_refused", detail) from error
    shape = config.stated.model_type, config.layers, config.hidden, config.intermediate or None, config.heads
    return Base(name, config.model_type, hashlib.sha256(msgspec.json.encode(shape) + signs).hexdigest()[:32])


def _embedding_file(folder: Path) -> Path:
    """Of those that are loaded. Others may lie beside them, such as Mistral's own format."""
    if (folder / SAFETENSORS_INDEX_FILE).exists():
        return folder / str(_of_embedding(read_file(folder / SAFETENSORS_INDEX_FILE, dict[str, Any])["weight_map"]))
    return folder / SAFETENSORS_SINGLE_FILE


def _of_embedding(tensors: dict[str, Any]) -> Any:
    for name, entry in tensors.items():
        if decoder_name(name) == f"{EMBEDDING}.weight":
            return entry
    raise ValueError(f"no safetensors file holds {EMBEDDING}.weight")


def _embedding_signs(file: BinaryIO) -> bytes:
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER:
        raise ValueError(f"{file.name} is not a safetensors file (a Git LFS pointer, perhaps)")
    tensor = _of_embedding(msgspec.json.decode(file.read(length), type=dict[str, Any]))
    (rows, width), (start, end) = tensor["shape"], tensor["data_offsets"]
    row_bytes = (end - start) // rows
    item = row_bytes // width
    sample = [
        os.pread(file.fileno(), row_bytes, 8 + length + start + n * rows // ROWS * row_bytes) for n in range(ROWS)
    ]
    return b"".join(sample)[item - 1 :: item].translate(_TOP_BIT)  # little-endian: the sign tops the last byte


def default_store(base: Base) -> str:
    return str(user_data_path("loramux") / "stores" / f"{base.model_type}-{base.fingerprint[:16]}")
