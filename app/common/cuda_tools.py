"""Finds what a GPU's kernels are built with: a CUDA toolkit where FlashInfer looks, or else NVIDIA's wheels."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

import psutil
from platformdirs import user_cache_path

from loramux.app.common.driver import LEAST_CUDA
from loramux.app.common.free_memory import free_memory
from loramux.app.common.startup import CannotStart
from loramux.kernels.host import processors

CUDA_MODULES = {"flashinfer": "flashinfer-python", "sgl_kernel": "sglang-kernel", "triton": "triton"}
USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
NVCC_MEMORY = 4 << 30  # for one of FlashInfer's files


def prepare_cuda_tools() -> None:
    """For this process and its children. Raises CannotStart for the first that is missing."""
    prepare_extra()
    prepare_nvcc()
    find_cxx()
    os.environ.setdefault("MAX_JOBS", str(compiler_jobs()))  # FlashInfer's, which would count the machine's cores


def compiler_jobs() -> int:
    """How many compilers may run at once. They leave half of the free memory to the server, which loads meanwhile."""
    return max(1, min(processors(), free_memory() // 2 // NVCC_MEMORY))


def prepare_extra() -> None:
    if missing := [package for module, package in CUDA_MODULES.items() if not find_spec(module)]:
        raise CannotStart(
            f"Serving on a GPU needs the `cuda` extra, and {', '.join(missing)} is missing. "
            "Install it with `pip install '.[cuda]'` or `uv sync --extra cuda`, or use --device cpu."
        )
    # The extra installs ninja beside this Python, which is not on PATH unless its environment was activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def prepare_nvcc() -> str:
    """Returns the one that FlashInfer will run. One that the environment names is never passed over."""
    home, named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"), os.environ.get("FLASHINFER_NVCC")
    nvcc = named or (f"{home}/bin/nvcc" if home else shutil.which("nvcc") or USUAL_NVCC)
    if not (home or named) and (wheels := wheels_toolkit()) and not _is_usable(nvcc):
        nvcc = _use_wheels(wheels)
    if not (found := shutil.which(nvcc)):
        raise CannotStart(
            f"Serving on a GPU needs the compiler nvcc, and there is no {nvcc}. Install the `cuda` extra again, which "
            "brings one, and unset CUDA_HOME or set it to a CUDA 13 toolkit. Or use --device cpu."
        )
    return found


def wheels_toolkit() -> Path | None:
    """The folder that NVIDIA's wheels share, if the compiler's is installed."""
    try:
        return Path(str(distribution("nvidia-cuda-nvcc").locate_file(f"nvidia/cu{LEAST_CUDA[0]}")))
    except PackageNotFoundError:
        return None


def _is_usable(nvcc: str) -> bool:
    """Whether it is new enough, and lies in its toolkit. FlashInfer looks for that beside it, even if it is a link."""
    if not (shutil.which(nvcc) and (Path(nvcc).parent.parent / "include/cuda_runtime.h").exists()):
        return False
    found = re.search(rb"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True).stdout)
    return found is not None and int(found[1]) >= LEAST_CUDA[0]


def _use_wheels(toolkit: Path) -> str:
    """A linker wants libcudart.so and libcuda.so. Wheels and drivers have those only with a version after the name."""
    driver = (Path(each.path) for each in psutil.Process().memory_maps() if "/libcuda.so." in each.path)
    libraries = sorted([*toolkit.glob("lib/*.so.*"), *driver])
    links = user_cache_path("loramux") / f"cuda-{hashlib.sha256(repr(libraries).encode()).hexdigest()[:16]}"
    try:
        links.mkdir(parents=True, exist_ok=True)
        for library in libraries:
            with suppress(FileExistsError):
                (links / f"{library.name.partition('.so.')[0]}.so").symlink_to(library)
    except OSError as error:
        raise CannotStart(f"Cannot prepare nvcc: {error}. Set XDG_CACHE_HOME to a folder of yours.") from error
    os.environ["CUDA_HOME"] = str(toolkit)
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(links), os.environ.get("LIBRARY_PATH")]))
    return str(toolkit / "bin/nvcc")


def find_cxx() -> str:
    if not (found := shutil.which(os.environ.get("CXX", "c++"))):
        raise CannotStart("Serving on a GPU needs a C++ compiler for nvcc. Install g++, or use --device cpu.")
    return found
