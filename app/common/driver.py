"""Asks the NVIDIA driver about itself and its GPUs. No context is made, so no GPU memory is taken."""

import ctypes
from pathlib import Path
from typing import NamedTuple

from loramux.app.common.startup import CannotStart

LIBRARY = "libcuda.so.1"
KERNEL_MODULE = Path("/sys/module/nvidia/version")
LEAST_CUDA, LEAST_DRIVER = (13, 0), 580  # what the `cuda` extra is built for, and the first driver that runs it
STUB_LIBRARY, NO_DEVICE = 34, 100  # of CUresult
SM_COUNT, MAJOR, MINOR = 16, 75, 76  # of CUdevice_attribute


class Gpu(NamedTuple):
    """One card, as the driver describes it."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    memory: int


class Driver:
    """The driver's library. Making one raises OSError where there is none."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._status = self._library.cuInit(0)

    def __str__(self) -> str:
        release = f" {KERNEL_MODULE.read_text().strip()}" if KERNEL_MODULE.exists() else ""
        return "NVIDIA driver{}, for CUDA {}.{}".format(release, *self.cuda)

    @property
    def cuda(self) -> tuple[int, int]:
        """The latest that it runs. NVIDIA's compatibility packages raise that, and leave the release as it is."""
        version = self._number("cuDriverGetVersion")
        return version // 1000, version % 1000 // 10

    @property
    def error(self) -> str | None:
        """Why it did not start, as CUDA names that."""
        name = ctypes.c_char_p(b"")
        self._library.cuGetErrorName(self._status, ctypes.byref(name))
        return (name.value or b"CUDA error %d" % self._status).decode() if self._status else None

    @property
    def broken(self) -> bool:
        """Whether it failed to start for another cause than that there is no GPU to be had."""
        return self._status not in (0, STUB_LIBRARY, NO_DEVICE)

    def count(self) -> int:
        """CUDA_VISIBLE_DEVICES counts."""
        return 0 if self._status else self._number("cuDeviceGetCount")

    def describe(self, index: int) -> Gpu:
        device, name, memory = self._number("cuDeviceGet", index), ctypes.create_string_buffer(256), ctypes.c_size_t()
        self._library.cuDeviceGetName(name, len(name), device)
        self._library.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        major, minor, sms = (self._number("cuDeviceGetAttribute", each, device) for each in (MAJOR, MINOR, SM_COUNT))
        return Gpu(name.value.decode(), (major, minor), sms, memory.value)

    def check(self) -> None:
        if self.cuda < LEAST_CUDA:
            raise CannotStart(
                f"The {self}, is too old: the kernels need CUDA {LEAST_CUDA[0]}. "
                f"Install driver {LEAST_DRIVER} or later, or use --device cpu."
            )

    def _number(self, function: str, *arguments: int) -> int:
        """What that function writes to its first argument, or 0 if it fails."""
        result = ctypes.c_int()
        return 0 if getattr(self._library, function)(ctypes.byref(result), *arguments) else result.value
