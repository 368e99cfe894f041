import json
import os
import sys
from pathlib import Path

import pytest

from loramux.app.cli.serve import parse_size
from loramux.app.common import cuda_tools, hardware
from loramux.app.common.startup import CannotStart


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(cuda_tools, "CUDA_MODULES", {"not_installed": "some-kernels"})
    with pytest.raises(CannotStart, match=r"`cuda` extra, and some-kernels is missing"):
        cuda_tools.prepare_cuda_tools()


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(cuda_tools, "CUDA_MODULES", {})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CannotStart, match=f"no {tmp_path}/bin/nvcc"):
        cuda_tools.prepare_cuda_tools()


@pytest.mark.parametrize(
    ("processors", "gigabytes", "asked", "jobs"),
    [(16, 500, None, "16"), (2, 500, None, "2"), (16, 24, None, "3"), (16, 1, None, "1"), (2, 1, "9", "9")],
)
def test_compilers_keep_to_the_processors_and_memory_that_there_are(monkeypatch, processors, gigabytes, asked, jobs):
    monkeypatch.setattr(os, "environ", {"MAX_JOBS": asked} if asked else {})
    for name in "prepare_extra", "prepare_nvcc", "find_cxx":
        monkeypatch.setattr(cuda_tools, name, lambda: None)
    monkeypatch.setattr(cuda_tools, "processors", lambda: processors)
    monkeypatch.setattr(cuda_tools, "free_memory", lambda: gigabytes << 30)
    cuda_tools.prepare_cuda_tools()
    assert os.environ["MAX_JOBS"] == jobs


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the wheels")
@pytest.mark.parametrize(
    ("release", "named", "chosen"),
    [
        (None, False, "wheels"),
        ("11.5", False, "wheels"),
        ("13.1, away from its toolkit", False, "wheels"),
        ("13.1", False, "system"),
        ("12.8", True, "system"),
    ],
)
def test_the_wheels_compiler_stands_in_for_a_missing_or_old_toolkit(monkeypatch, tmp_path, release, named, chosen):
    wheels, system = tmp_path / "wheels", tmp_path / "system"
    files = [wheels / "bin/nvcc", wheels / "lib/libcudart.so.13", *[system / "bin/nvcc"] * bool(release)]
    for path in files + [system / "include/cuda_runtime.h"] * ("away" not in str(release)):
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'")
        path.chmod(0o755)
    environment = {"PATH": f"{system}/bin", "XDG_CACHE_HOME": f"{tmp_path}/cache", "LIBRARY_PATH": "/mine"}
    monkeypatch.setattr(os, "environ", environment | ({"CUDA_HOME": str(system)} if named else {}))
    monkeypatch.setattr(cuda_tools, "USUAL_NVCC", f"{tmp_path}/absent")
    monkeypatch.setattr(cuda_tools, "wheels_toolkit", lambda: wheels)
    assert cuda_tools.prepare_nvcc() == cuda_tools.prepare_nvcc() == f"{tmp_path}/{chosen}/bin/nvcc"
    *links, mine = os.environ["LIBRARY_PATH"].split(":")
    assert mine == "/mine"
    assert [Path(each, "libcudart.so").readlink() for each in links] == [files[1]] * (chosen == "wheels")


@pytest.mark.parametrize("found_by", ["PATH", "CUDA_HOME", "its usual place"])
def test_without_the_wheels_a_toolkit_is_used_as_it_is(monkeypatch, tmp_path, found_by):
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    nvcc.touch(0o755)
    given = {"PATH": str(nvcc.parent) if found_by == "PATH" else ""}
    given |= {"CUDA_HOME": str(tmp_path)} if found_by == "CUDA_HOME" else {}
    monkeypatch.setattr(os, "environ", given.copy())
    monkeypatch.setattr(cuda_tools, "USUAL_NVCC", str(nvcc) if found_by == "its usual place" else f"{tmp_path}/absent")
    monkeypatch.setattr(cuda_tools, "wheels_toolkit", lambda: None)
    assert (cuda_tools.prepare_nvcc(), os.environ) == (str(nvcc), given)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"torch_dtype": "float16"}, "float16"),
        ({"dtype": "float16"}, "float16"),
        ({"dtype": "float32"}, "bfloat16"),
        ({"text_config": {"dtype": "float16"}}, "float16"),
        ({"dtype": "bfloat16", "text_config": {"dtype": "float16"}}, "bfloat16"),
        ({"model_type": "llama", "dtype": "float16"}, "float16"),
        ({"model_type": "gemma3", "text_config": {"dtype": "float16"}}, "bfloat16"),
        *(({"model_type": name, "dtype": "float16"}, "bfloat16") for name in ("gemma3_text", "gemma4", "glm", "glm4")),
    ],
)
def test_a_gpu_computes_in_16_bits_and_a_cpu_in_32(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert hardware.choose_dtype("cuda", tmp_path) == expected
    assert hardware.choose_dtype("cpu", tmp_path) == "float32"


def test_sizes():
    sizes = {"2560MiB": 2560 << 20, "1.5 gib": 3 << 29, "4GB": 4 * 10**9, "1024": 1024, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
