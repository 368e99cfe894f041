"""The choice of device and dtype, made without the seconds that importing torch takes."""

import ctypes
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loramux.app.common.files import read_file
from loramux.app.common.messages import Device, DType
from loramux.app.common.startup import CannotStart
from loramux.base_model.models.registry import OVERFLOW_FLOAT16, WITH_VISION

CUDA_MODULES = {"flashinfer": "flashinfer-python", "sgl_kernel": "sglang-kernel", "triton": "triton"}


def count_gpus() -> int:
    """As the driver sees them, so CUDA_VISIBLE_DEVICES counts. No context is made, so no GPU memory is taken."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def choose_device(asked: str) -> Device:
    if asked == "cpu":
        return "cpu"
    if count_gpus():
        prepare_cuda_tools()
        return "cuda"
    if asked == "cuda":
        raise CannotStart("No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu.")
    return "cpu"


def prepare_cuda_tools() -> None:
    """Check for what FlashInfer needs to compile its kernels, looking where it looks."""
    if missing := [package for module, package in CUDA_MODULES.items() if not find_spec(module)]:
        raise CannotStart(
            f"Serving on a GPU needs the `cuda` extra, and {', '.join(missing)} is missing. "
            "Install it with `pip install '.[cuda]'` or `uv sync --extra cuda`, or use --device cpu."
        )
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not shutil.which(os.environ.get("FLASHINFER_NVCC", nvcc)):
        raise CannotStart(
            f"Serving on a GPU needs the compiler nvcc, and there is no {nvcc}. "
            "Install the CUDA 13 toolkit and set CUDA_HOME, or use --device cpu."
        )
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise CannotStart("Serving on a GPU needs a C++ compiler for nvcc. Install g++, or use --device cpu.")
    # The extra installs ninja beside this Python, which is not on PATH unless its environment was activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def choose_dtype(device: Device, model_folder: Path) -> DType:
    if device == "cpu":
        return "float32"
    try:
        config = read_file(model_folder / "config.json", dict[str, Any])
    except ValueError as error:
        raise CannotStart(f"Cannot serve {model_folder}: {error}. Name a folder that transformers saved.") from error
    if WITH_VISION.get(model_type := str(config.get("model_type")), model_type) in OVERFLOW_FLOAT16:
        return "bfloat16"
    stated = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"
