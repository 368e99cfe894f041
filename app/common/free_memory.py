"""The host memory that default budgets are shares of."""

from contextlib import suppress
from pathlib import Path

import psutil

CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    """What is free on the machine, or what the container allows if that is less."""
    free: int = psutil.virtual_memory().available
    for limit in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or "max"
            free = min(free, int(limit.read_text()))
    return free
