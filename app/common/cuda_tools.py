"""Finds what a GPU's kernels are built with, looking where FlashInfer looks."""

import os
import shutil
import sysconfig
from importlib.util import find_spec

from loramux.app.common.startup import CannotStart

CUDA_MODULES = {"flashinfer": "flashinfer-python", "sgl_kernel": "sglang-kernel", "triton": "triton"}


def prepare_cuda_tools() -> None:
    """For this process and its children. Raises CannotStart for the first that is missing."""
    prepare_extra()
    prepare_nvcc()
    find_cxx()


def prepare_extra() -> None:
    if missing := [package for module, package in CUDA_MODULES.items() if not find_spec(module)]:
        raise CannotStart(
            f"Serving on a GPU needs the `cuda` extra, and {', '.join(missing)} is missing. "
            "Install it with `pip install '.[cuda]'` or `uv sync --extra cuda`, or use --device cpu."
        )
    # The extra installs ninja beside this Python, which is not on PATH unless its environment was activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def prepare_nvcc() -> str:
    """Returns the one that FlashInfer will run."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not (found := shutil.which(nvcc := os.environ.get("FLASHINFER_NVCC", nvcc))):
        raise CannotStart(
            f"Serving on a GPU needs the compiler nvcc, and there is no {nvcc}. "
            "Install the CUDA 13 toolkit and set CUDA_HOME, or use --device cpu."
        )
    return found


def find_cxx() -> str:
    if not (found := shutil.which(os.environ.get("CXX", "c++"))):
        raise CannotStart("Serving on a GPU needs a C++ compiler for nvcc. Install g++, or use --device cpu.")
    return found
