"""An adapter's weights file: its tensors, mapped and not copied, and the check of their values."""

import math
import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.files import SAFETENSORS, refuse_lfs_pointer

AGAIN = "Copy or save the adapter again."


def read_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        refuse_lfs_pointer(path.name, file.read(32))
    return _read_pickle(path) if path.suffix == ".bin" else _read_safetensors(path)


def largest_value(key: str, tensor: Tensor, dtype: torch.dtype) -> float:
    """The largest magnitude in the tensor, in one pass. Refuses what `dtype` cannot hold."""
    low, high = map(float, tensor.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise AdapterRejected(
            f"{quote(key)} holds NaN or infinite values, so training diverged or the file is damaged. "
            "Use an earlier checkpoint."
        )
    largest = max(-low, high)
    if largest > torch.finfo(dtype).max:
        cure = "Serve the model with --dtype bfloat16." if dtype == torch.float16 else "Use an earlier checkpoint."
        name = str(dtype).removeprefix("torch.")
        raise AdapterRejected(f"{quote(key)} holds a value of size {largest:.3g}, too large for {name}. {cure}")
    return largest


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, RuntimeError, TypeError, ValueError) as error:  # torch's, for shapes that it cannot make
        if zipfile.is_zipfile(path):
            raise AdapterRejected(f"{path.name} was written by torch.save. Rename it to {path.stem}.bin.") from error
        raise AdapterRejected(f"{path.name} is truncated or damaged: {quote(str(error))}. {AGAIN}") from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is compressed, which torch.save never does")
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise AdapterRejected(
            f"{path.name} is damaged, or holds objects other than tensors, and loading those could run code. "
            f"Save the adapter as {SAFETENSORS}, which is PEFT's default."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise AdapterRejected(
            f"{path.name} is truncated, damaged or not written by torch.save: {quote(str(error))}. {AGAIN}"
        ) from error
    if not isinstance(stored, dict) or not all(isinstance(key, str) and _is_plain(v) for key, v in stored.items()):
        raise AdapterRejected(
            f"{path.name} does not map names to ordinary tensors. Save the adapter with PeftModel.save_pretrained."
        )
    return {key: tensor.detach() for key, tensor in stored.items()}


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu and not value.is_nested
