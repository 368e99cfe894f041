"""What this process may use of its host, as its CPU affinity and its control groups say. This imports no torch.

Slurm and systemd limit a group far down the tree, and any group above it, so each one up to the mount's root counts.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def control_groups(controller: str) -> list[Path]:
    """The folders of this process's groups and of their ancestors: in cgroup v2, and in v1 for that controller."""
    try:
        memberships, mounts = (os.fsdecode((PROC / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return []
    own = {name: path for _, names, path in (line.split(":", 2) for line in memberships) for name in names.split(",")}
    folders = []
    for fields in (line.split(" ") for line in mounts):
        kind, options = fields[-3], fields[-1].split(",")
        name = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options else None
        if name is not None and name in own:
            root, mount = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in fields[3:5])
            group = PurePosixPath(own[name])
            below = group.relative_to(root) if group.is_relative_to(root) and ".." not in group.parts else Path()
            folders += [Path(mount, each) for each in (below, *below.parents)]
    return folders


def cpu_quota() -> float:
    """How many processors' time the groups allow. Infinite if they set no limit."""
    quotas = [math.inf]
    for folder in control_groups("cpu"):
        for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def processors() -> int:
    """How many threads can run at once without being throttled for long."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


def loading_threads() -> int:
    """How many threads copy, hash or pack one adapter. The other half of the processors goes on serving."""
    return min(max(processors() // 2, 2), 8)
