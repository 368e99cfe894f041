"""A libcuda.so.1 that answers what the driver is asked before any GPU is used, as its environment tells it to."""

import os
import shutil
import subprocess
import sys

import pytest

SOURCE = """
#include <stdio.h>
#include <stdlib.h>
static int told(const char *name) { return atoi(getenv(name)); }
int cuInit(unsigned flags) { return told("FAKE_STATUS"); }
int cuGetErrorName(int status, const char **name) {
    *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
    return 0;
}
int cuDriverGetVersion(int *version) { *version = told("FAKE_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int room, int device) { snprintf(name, room, "Fake %d", device); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 24ul << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? told("FAKE_SM") / 10 : which == 76 ? told("FAKE_SM") % 10 : which == 16 ? 58 : -1;
    return 0;
}
"""


@pytest.fixture(scope="session")
def with_driver(tmp_path_factory):
    """Runs `loramux` with that driver, and returns how it ended."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=SOURCE, text=True, check=True)

    def run(*arguments, cuda=13000, status=0, sm=89, **variables):
        told = {"FAKE_CUDA": str(cuda), "FAKE_STATUS": str(status), "FAKE_SM": str(sm)}
        told["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        command = [sys.executable, "-m", "loramux", *arguments]
        return subprocess.run(command, env=os.environ | told | variables, capture_output=True, text=True)

    return run
