"""The engine's view of the host arena."""

import mmap
import time

import structlog
import torch
from torch import Tensor

from loramux.app.common.host_arena import map_arena

log = structlog.get_logger()
PORTABLE = 1  # cudaHostRegisterPortable
_locked: list[Tensor] = []  # for good: CUDA would take whatever came to lie at their addresses for the old pages


class PageLockFailed(Exception):
    pass


def open_host(descriptor: int) -> Tensor:
    return torch.frombuffer(map_arena(descriptor), dtype=torch.uint8)


def page_lock(host: Tensor, flag: str = "--host-adapter-memory") -> None:
    """Let the GPU copy from `host` at full speed, without the CPU. The packer may be writing to it meanwhile."""
    started = time.perf_counter()
    # Registering holds up other CUDA calls, such as those that load the weights, so have the pages made before it.
    host[:: mmap.PAGESIZE].max()
    touched = time.perf_counter()
    status = int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), PORTABLE))
    if status:
        raise PageLockFailed(
            f"CUDA could not page-lock {len(host):,} bytes of host memory (error {status}). "
            f"Lower {flag}, or raise the limit on locked memory (ulimit -l)."
        )
    _locked.append(host)
    log.info(
        "host memory page-locked",
        flag=flag,
        bytes=len(host),
        touch_seconds=round(touched - started, 1),
        register_seconds=round(time.perf_counter() - touched, 1),
    )
