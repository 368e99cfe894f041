"""The host memory that default budgets are shares of: the machine's, or what the control groups allow."""

from collections.abc import Iterator
from contextlib import suppress

import psutil

from loramux.kernels.host import control_groups

# The file of a limit, that of the use, and the prefix in memory.stat that counts the groups below too.
LIMITS = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # past it, a process is slowed to a crawl
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def free_memory() -> int:
    free: int = min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])
    return max(free, 0)


def total_memory() -> int:
    total: int = min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])
    return total


def _limits() -> Iterator[tuple[int, int]]:
    """Each with what is used of it. Cached files, such as weights that were just read, give way and do not count."""
    for folder in control_groups("memory"):
        for limit_file, use_file, prefix in LIMITS:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                limit, used = int((folder / limit_file).read_text()), 0
                with suppress(OSError):  # some sandboxes do not say what is used, or how much of that is files
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    used = int((folder / use_file).read_text()) - cached
                yield limit, used
