"""How many threads torch and numpy compute with, and how those wait. Both are read when the libraries are imported."""

import os

import psutil

from loramux.kernels.host import processors

ASKED_THREADS = os.environ.get("OMP_NUM_THREADS")  # by the user, before `limit_threads` gives it a value


def limit_threads() -> None:
    """For this process and its children. The libraries count the machine's cores, whatever a cgroup allows."""
    if not ASKED_THREADS and (allowed := processors()) < (os.cpu_count() or 1):
        os.environ["OMP_NUM_THREADS"] = str(min(allowed, psutil.cpu_count(logical=False) or allowed))


def waiting_asleep() -> dict[str, str]:
    """The environment of a process that computes on the CPU.

    OpenMP's threads otherwise spin for each other, which beside other work keeps the awaited one from running.
    """
    return {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
