"""A server's processes, for tests of how it starts and ends."""

import os
import subprocess
import sys

import psutil

LONG = {"prompt": "x", "n": 4, "max_new_tokens": 500, "ignore_eos": True}


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def fail_to_start(*arguments, meanwhile=lambda stderr: None, **env):
    command = [sys.executable, "-m", "loramux", "serve", "--port", "0", *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "COLUMNS": "300"} | env
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            meanwhile(process.stderr)
            _, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode != 0
    assert "Traceback" not in stderr
    return stderr
