"""Memory and processors follow the control groups, laid out as container engines, systemd and Slurm lay them out."""

import os
from types import SimpleNamespace

import psutil
import pytest

from loramux.app.common.free_memory import free_memory, total_memory
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings
from loramux.app.registry.cache.host_tier import default_budget
from loramux.app.server.launch import launch
from loramux.kernels import host
from tests.support.engine.harness import Harness

MIB, GIB = 1 << 20, 1 << 30
V2 = "/ {}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "{root} {{}}/memory rw - cgroup cgroup rw,memory", "{root} {{}}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
NO_V1_LIMIT = 9223372036854771712
JOB = "slurm/uid_7/job_9"
LAYOUTS = {  # /proc/self/cgroup, the mounts, the files; then the processors, and the free and total GiB
    "no limits": ("0::/", [V2], {"v2/cpu.max": "max 100000", "v2/memory.max": "max"}, (64, 200, 256)),
    "a container": (
        "0::/",
        [V2],
        {"v2/cpu.max": "150000 100000", "v2/memory.max": 8 * GIB, "v2/memory.current": 7 * GIB}
        | {"v2/memory.stat": f"anon {GIB}\nshmem {GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}"},
        (2, 6, 8),
    ),
    "a systemd service in a slice": (
        "0::/ml.slice/a:b.service",
        [V2],
        {"v2/ml.slice/cpu.max": "400000 100000", "v2/ml.slice/a:b.service/cpu.max": "800000 100000"}
        | {"v2/ml.slice/memory.max": 32 * GIB, "v2/ml.slice/memory.current": 29 * GIB}
        | {"v2/ml.slice/memory.stat": "active_file 0"}
        | {"v2/ml.slice/a:b.service/memory.max": "max", "v2/ml.slice/a:b.service/memory.high": 16 * GIB}
        | {"v2/other.slice/memory.max": GIB},
        (4, 3, 16),
    ),
    "Slurm on v1": (
        f"4:memory:/{JOB}/step_0\n3:cpu,cpuacct:/\n1:name=systemd:/user.slice\n0::/user.slice",
        [V2, *(each.format(root="/") for each in V1)],
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": NO_V1_LIMIT, f"memory/{JOB}/step_0/memory.limit_in_bytes": NO_V1_LIMIT}
        | {f"memory/{JOB}/memory.limit_in_bytes": 10 * GIB, f"memory/{JOB}/memory.usage_in_bytes": 5 * GIB}
        | {f"memory/{JOB}/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}"},
        (64, 6, 10),
    ),
    "Docker on v1, which mounts only its own group": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        [each.format(root="/docker/abc") for each in V1],
        {"cpu/cpu.cfs_quota_us": 20000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 4 * GIB},
        (1, 4, 4),
    ),
    "outside its namespace, and over its limit": (
        "0::/../elsewhere",
        [V2],
        {"v2/memory.high": 2 * GIB, "v2/memory.current": 3 * GIB, "elsewhere/memory.max": GIB}
        | {"v2/memory.stat": "active_file 0"},
        (64, 0, 2),
    ),
    "a sandbox that does not say how much of its use is cached files": (
        "4:memory:/\n3:cpu,cpuacct:/",
        [each.format(root="/") for each in V1],
        {"memory/memory.limit_in_bytes": 16 * GIB, "memory/memory.usage_in_bytes": 16 * GIB},
        (64, 16, 16),
    ),
}


@pytest.fixture
def limit(monkeypatch, tmp_path):
    """A machine of 64 processors and 256 GiB."""
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=200 * GIB, total=256 * GIB))

    def lay_out(groups, mounts, files):
        root = tmp_path / "a space"
        lines = ["/ / rw - ext4  rw", *(mount.format(str(root).replace(" ", r"\040")) for mount in mounts)]
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        (tmp_path / "mountinfo").write_text("".join(f"30 20 0:26 {line}\n" for line in lines))
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")

    return lay_out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_counts(limit, layout):
    *files, expected = LAYOUTS[layout]
    limit(*files)
    assert (host.processors(), free_memory() / GIB, total_memory() / GIB) == expected


def test_affinity_counts_without_any_groups(limit, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7})
    assert (host.processors(), free_memory()) == (3, 200 * GIB)


def test_a_group_with_no_memory_left_is_named_at_the_start(limit):
    limit(*LAYOUTS["outside its namespace, and over its limit"][:3])
    with pytest.raises(SystemExit, match=r"No memory is free.*--host-adapter-memory"):
        launch(Settings(model="unused", served_model_name="unused", engine=EngineSettings(model_folder="")), None)


def test_default_budgets_follow_a_containers_limit(model_folder, limit):
    limit("0::/", [V2], {"v2/memory.max": GIB, "v2/memory.current": GIB - 100 * MIB, "v2/memory.stat": "anon 0"})
    assert default_budget() == 24 * MIB
    assert Harness(EngineSettings(model_folder=str(model_folder))).engine.runner.budget.adapter_bytes == 15 * MIB
