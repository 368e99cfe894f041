"""CUDA's virtual memory: addresses that stay, for tensors and graphs, while the memory under them comes and goes.

An extent is a range of addresses on GPU 0, in whole granules.
"""

import ctypes
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor
from triton.backends.nvidia.driver import include_dirs, libraries, library_dirs
from triton.runtime.build import compile_module_from_src

from loramux.app.engine.runner.device_memory import GRANULE


@cache
def _library() -> ctypes.CDLL:
    """Triton builds and keeps it, as it does its own launchers."""
    source = Path(__file__).with_suffix(".c")
    module = compile_module_from_src(source.read_text(), source.stem, library_dirs(), include_dirs, libraries)
    library = ctypes.CDLL(module.__file__)
    library.map_memory.argtypes = ctypes.c_uint64, ctypes.c_size_t, ctypes.c_int
    return library


@cache
def allocator() -> Any:
    """For a `torch.cuda.MemPool`, each of whose segments is then one mapped extent."""
    return torch.cuda.CUDAPluggableAllocator(_library()._name, "allocate_segment", "free_segment").allocator()


def reserve(size: int) -> range:
    size += -size % GRANULE
    start = int(_checked(*driver.cuMemAddressReserve(size, 0, 0, 0)))
    return range(start, start + size)


def unreserve(extent: range) -> None:
    _checked(*driver.cuMemAddressFree(extent.start, len(extent)))


def map_memory(extent: range) -> None:
    """Raises torch.OutOfMemoryError. The contents are undefined."""
    _checked(driver.CUresult(_library().map_memory(extent.start, len(extent), 0)))


def unmap(extent: range) -> None:
    """It must have been mapped as one, and the device must be done with it."""
    _checked(*driver.cuMemUnmap(extent.start, len(extent)))


def zero(extent: range) -> None:
    _checked(*driver.cuMemsetD32(extent.start, 0, len(extent) // 4))


def copy(to: int, source: int, size: int) -> None:
    """Between the device and page-locked host memory, either way."""
    _checked(*driver.cuMemcpy(to, source, size))


def allocate_host(size: int) -> int:
    """Page-locked, and of just that size, where torch would round it up to a power of two."""
    return int(_checked(*driver.cuMemHostAlloc(size, 0)))


def free_host(address: int) -> None:
    _checked(*driver.cuMemFreeHost(address))


def as_tensor(start: int, size: int, owner: object) -> Tensor:
    """Bytes, of which the first must be mapped now. They keep `owner` alive."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device="cuda:0")


def _checked(status: Any, result: Any = None) -> Any:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA is out of memory.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA's virtual memory failed with {status.name}.")
    return result
