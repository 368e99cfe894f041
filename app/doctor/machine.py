"""Looks at the software, the driver, the compilers and the limits that a server would have here."""

import math
import os
import platform
import resource
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from loramux.app.common.cuda_tools import find_cxx, prepare_extra, prepare_nvcc
from loramux.app.common.driver import Driver, Gpu
from loramux.app.common.free_memory import free_memory, total_memory
from loramux.app.common.startup import CannotStart
from loramux.app.doctor.report import Diagnosis, Health
from loramux.kernels.host import cpu_quota, processors

PACKAGES = "torch", "triton", "flashinfer-python", "sglang-kernel", "transformers", "peft"
VARIABLES = "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "FLASHINFER_NVCC", "CC", "CXX", "OMP_NUM_THREADS"
SHARED_MEMORY = Path("/dev/shm")
LEAST_SHARED_MEMORY = 1 << 30  # what NVIDIA advises for NCCL in a container
COMPILE_SECONDS = 120


def software() -> Iterator[Diagnosis]:
    def installed(package: str) -> str:
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    system = f"{installed('loramux')}, Python {platform.python_version()}, {platform.platform()}"
    variables = " ".join(f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ)
    yield Diagnosis("Software", "system", "ok", system)
    yield Diagnosis("Software", "packages", "ok", ", ".join(map(installed, PACKAGES)))
    yield Diagnosis("Software", "variables", "ok", variables or "none that bear on this")


def gpus(required: bool) -> tuple[list[Diagnosis], list[Gpu]]:
    """Having no GPU is a failure only if one is `required`, but a driver that is broken always is."""
    absent: Health = "failed" if required else "warning"
    try:
        driver = Driver()
    except OSError as error:
        return [Diagnosis("GPU", "driver", absent, f"There is no NVIDIA driver, so only a CPU can serve: {error}")], []
    cards = [driver.describe(index) for index in range(driver.count())]
    if not cards:
        status = absent if driver.error in (None, "CUDA_ERROR_NO_DEVICE") else "failed"
        detail = f"The {driver}, shows no GPU: {driver.error}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        return [Diagnosis("GPU", "driver", status, detail)], []

    def checked() -> str:
        driver.check()
        return str(driver)

    found = [_attempt("GPU", "driver", checked, "failed")]
    for index, (name, (major, minor), sm_count, memory) in enumerate(cards):
        detail = f"{name}, sm_{major}{minor}, {sm_count} SMs, {_size(memory)}"
        if major < 8:  # the first is the one that serves
            status = "warning" if index else "failed"
            found.append(Diagnosis("GPU", f"card {index}", status, f"{detail}. The kernels need Ampere or later."))
        else:
            found.append(Diagnosis("GPU", f"card {index}", "ok", detail))
    return found, cards


def compilers(card: Gpu | None) -> Iterator[Diagnosis]:
    """Only a GPU needs them. With one, nvcc is tried on a small file."""

    def extra() -> str:
        prepare_extra()
        return "installed"

    def nvcc() -> str:
        path = prepare_nvcc()
        release = next((line for line in _run(path, "--version") if "release" in line), "")
        if card:
            with tempfile.TemporaryDirectory() as folder:
                (source := Path(folder, "trial.cu")).write_text("#include <cuda_fp8.h>\n__global__ void trial() {}\n")
                _run(path, "-arch=sm_{}{}".format(*card.capability), "-c", str(source), "-o", f"{source}.o")
        return f"{path}: {release}" + (". It builds for card 0" if card else "")

    def cxx() -> str:
        return " ".join([f"{find_cxx()}:", *_run(find_cxx(), "--version")[:1]])

    def headers() -> str:
        if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
            raise CannotStart(f"Triton needs {header}. Install Python's headers, such as the package python3-dev.")
        return str(header.parent)

    for name, look in {"cuda extra": extra, "nvcc": nvcc, "C++": cxx, "Python's headers": headers}.items():
        yield _attempt("Compilers", name, look, "failed" if card else "warning")


def limits(cards: int) -> Iterator[Diagnosis]:
    quota = "" if math.isinf(cpu_quota()) else f", under a cgroup's quota of {cpu_quota():g}"
    yield Diagnosis("Limits", "processors", "ok", f"{processors()} of the machine's {os.cpu_count()}{quota}")
    whole = psutil.virtual_memory().total
    limited = f", which a cgroup allows of the machine's {_size(whole)}" if total_memory() < whole else ""
    yield Diagnosis("Limits", "memory", "ok", f"{_size(free_memory())} free of {_size(total_memory())}{limited}")
    with suppress(OSError):  # a Mac has none
        room = shutil.disk_usage(SHARED_MEMORY).free
        short = cards > 1 and room < LEAST_SHARED_MEMORY
        advice = f". With --tensor-parallel, give NCCL {_size(LEAST_SHARED_MEMORY)} or more: see Docker's --shm-size"
        yield Diagnosis("Limits", "/dev/shm", "warning" if short else "ok", f"{_size(room)} free{advice * short}")
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield Diagnosis("Limits", "locked memory", "ok", "no limit" if locked == resource.RLIM_INFINITY else _size(locked))


def _attempt(section: str, name: str, look: Callable[[], str], otherwise: Health) -> Diagnosis:
    try:
        return Diagnosis(section, name, "ok", look())
    except (CannotStart, OSError, subprocess.TimeoutExpired) as error:
        return Diagnosis(section, name, otherwise, str(error))


def _run(*command: str) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS)
    if done.returncode:
        raise CannotStart(f"`{' '.join(command[:2])}` ended with status {done.returncode}:\n{done.stderr.strip()}")
    return done.stdout.splitlines()


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1 << 30 else f"{round(size / 2**20, 2):g} MiB"
