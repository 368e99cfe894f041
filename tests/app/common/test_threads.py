"""The threads of every process follow what the command may use, and an old driver is named before any download."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.server.fake_driver import with_driver  # noqa: F401

PROBE = """
import os, sys, psutil
from contextlib import closing
from loramux.app.cli import main
from loramux.app.common import threads
from loramux.app.common.child_process import Child

os.cpu_count, psutil.cpu_count, threads.processors = lambda: 64, lambda logical: 32, lambda: int(sys.argv[1])
def command(**_):
    with closing(Child(["sh", "-c", "echo ${OMP_NUM_THREADS-unset}"], None, None)) as child:
        child.process.wait()
main.app = command
main.main()
"""


@pytest.mark.parametrize(
    ("allowed", "asked", "expected"), [(3, None, "3"), (48, None, "32"), (64, None, "unset"), (3, "5", "5")]
)
def test_children_get_the_threads_that_the_command_may_use(allowed, asked, expected):
    """On a machine of 32 cores and 64 processors."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"OMP_NUM_THREADS": asked} if asked else {}
    seen = subprocess.check_output([sys.executable, "-c", PROBE, str(allowed)], env=environment, text=True)
    assert seen.strip() == expected


def test_an_engine_on_a_cpu_waits_asleep(server):
    assert psutil.Process(server.engine_pid).environ()["OMP_WAIT_POLICY"] == os.getenv("OMP_WAIT_POLICY", "PASSIVE")


@pytest.mark.parametrize("command", [("serve", "some/model"), ("demo", "--device", "cuda")])
def test_an_old_driver_is_named_before_any_download(with_driver, tmp_path, command):  # noqa: F811
    """A download would fail with another message, as the hub is off."""
    done = with_driver(*command, "--port", "0", cuda=12080, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert done.returncode == 1 and "Fetching" not in done.stderr
    assert "for CUDA 12.8, is too old: the kernels need CUDA 13. Install driver 580 or later" in done.stderr


def test_a_broken_driver_is_named_and_the_cpu_does_not_stand_in(with_driver, tmp_path):  # noqa: F811
    done = with_driver("serve", "some/model", "--port", "0", status=803, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert done.returncode == 1 and "fails with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in done.stderr
