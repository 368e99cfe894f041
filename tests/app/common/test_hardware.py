import json

import pytest

from loramux.app.cli.serve import parse_size
from loramux.app.common import cuda_tools, hardware
from loramux.app.common.startup import CannotStart


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(cuda_tools, "CUDA_MODULES", {"not_installed": "some-kernels"})
    with pytest.raises(CannotStart, match=r"`cuda` extra, and some-kernels is missing"):
        cuda_tools.prepare_cuda_tools()


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_tools, "CUDA_MODULES", {})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CannotStart, match=f"no {tmp_path}/bin/nvcc"):
        cuda_tools.prepare_cuda_tools()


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
