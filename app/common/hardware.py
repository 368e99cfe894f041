"""The choice of device and dtype, made without the seconds that importing torch takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from loramux.app.common.cuda_tools import prepare_cuda_tools
from loramux.app.common.driver import Driver
from loramux.app.common.files import read_model_config
from loramux.app.common.messages import Device, DType
from loramux.app.common.startup import CannotStart
from loramux.base_model.models.registry import OVERFLOW_FLOAT16, WITH_VISION


def count_gpus() -> int:
    try:
        return Driver().count()
    except OSError:
        return 0


def choose_device(asked: str) -> Device:
    if asked == "cpu":
        return "cpu"
    if count_gpus():
        Driver().check()
        prepare_cuda_tools()
        return "cuda"
    with suppress(OSError):
        if (driver := Driver()).broken:
            raise CannotStart(f"The {driver}, fails with {driver.error}. Check `nvidia-smi`, or use --device cpu.")
    if asked == "cuda":
        raise CannotStart("No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu.")
    return "cpu"


def choose_dtype(device: Device, model_folder: Path) -> DType:
    if device == "cpu":
        return "float32"
    try:
        config = read_model_config(model_folder, dict[str, Any])
    except ValueError as error:
        raise CannotStart(f"Cannot serve {model_folder}: {error}. Name a folder that transformers saved.") from error
    if WITH_VISION.get(model_type := str(config.get("model_type")), model_type) in OVERFLOW_FLOAT16:
        return "bfloat16"
    stated = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"
