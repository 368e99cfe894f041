"""A base's fingerprint, told from the checkpoint itself and without torch.

It covers the model's shape and the signs of some rows of its embedding. Quantizers leave the embedding alone and casts
keep signs, so every serving of one base agrees. So do some of its fine-tunes, which base_samples.py tells apart.
"""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE, SAFETENSORS_SINGLE_FILE
from platformdirs import user_data_path

from loramux.app.common.errors import Problem
from loramux.app.common.files import read_file
from loramux.app.registry.store.records import Base
from loramux.base_model.config import ModelConfig, ModelImpl, ModelRejected
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.names import decoder_name
from loramux.base_model.specs.linear import EMBEDDING

ROWS = 64
MAX_HEADER = 100_000_000  # safetensors' own limit
_HEAD_NAME = re.compile("head|out")
_TOP_BIT = bytes(byte >> 7 for byte in range(256))


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int  # in the file
    size: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item(self) -> int:
        return self.size // max(self.numel, 1)

    def read(self, first: int, count: int) -> bytes:
        """So many values, from that one on."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.start + first * self.item)
            data = file.read(count * self.item)
        if len(data) != count * self.item:
            raise ValueError(f"{self.path.name} is cut short")
        return data


@contextmanager
def reading_base(folder: Path) -> Iterator[None]:
    try:
        yield
    except ModelRejected as error:
        raise Problem("model_refused", str(error)) from error
    except (OSError, ValueError, KeyError) as error:
        detail = f"Cannot read the model in {folder}: {error}. Name a whole folder that transformers saved."
        raise Problem("model_refused", detail) from error


def identify_base(folder: Path, name: str, impl: ModelImpl = "auto") -> Base:
    with reading_base(folder):
        config = read_config(folder, impl)  # with its defaults, which one copy leaves out and another spells out
        embedding = _find_embedding(stored_tensors(folder), config)
        (rows, width), item = embedding.shape, embedding.item
        sample = b"".join(embedding.read(n * rows // ROWS * width, width) for n in range(ROWS))
    signs = sample[item - 1 :: item].translate(_TOP_BIT)  # little-endian: the sign tops the last byte
    shape = config.stated.model_type, config.layers, config.hidden, config.intermediate or None, config.heads
    return Base(name, config.model_type, hashlib.sha256(msgspec.json.encode(shape) + signs).hexdigest()[:32])


def _find_embedding(tensors: dict[str, StoredTensor], config: ModelConfig) -> StoredTensor:
    """Only torch could tell where transformers keeps it. Like the head, it has a row for each token."""
    if embedding := tensors.get(f"{EMBEDDING}.weight"):
        return embedding
    tables = [name for name, each in tensors.items() if len(each.shape) == 2 and each.shape[0] == config.vocab_size]
    if config.impl == "native" or not tables:
        raise ValueError(f"no safetensors file holds {EMBEDDING}.weight")
    return tensors[min(tables, key=lambda name: (bool(_HEAD_NAME.search(name)), name))]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """By our names, of the files that are loaded. Others may lie beside them, such as Mistral's own format."""
    names = {SAFETENSORS_SINGLE_FILE}
    if (folder / SAFETENSORS_INDEX_FILE).exists():
        names = set(read_file(folder / SAFETENSORS_INDEX_FILE, dict[str, Any])["weight_map"].values())
    tensors = {}
    for path in (folder / str(name) for name in sorted(names)):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER:
                raise ValueError(f"{path} is not a safetensors file (a Git LFS pointer, perhaps)")
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = (8 + length + offset for offset in tensor["data_offsets"])
            tensors[decoder_name(name)] = StoredTensor(path, tensor["dtype"], tensor["shape"], start, end - start)
    return tensors


def default_store(base: Base) -> str:
    return str(user_data_path("loramux") / "stores" / f"{base.model_type}-{base.fingerprint[:16]}")
