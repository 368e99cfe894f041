"""FlashInfer's modules are built in the background. These need the `cuda` extra, and build only small C++ files."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

pytestmark = pytest.mark.soak


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Imported here, as that takes seconds."""
    pytest.importorskip("flashinfer", reason="needs the `cuda` extra")
    from flashinfer.jit import core, env

    from loramux.kernels.compiling import flashinfer_modules as modules

    monkeypatch.setattr(env, "FLASHINFER_JIT_DIR", tmp_path / "built")
    monkeypatch.setattr(env, "FLASHINFER_GEN_SRC_DIR", tmp_path / "sources")
    monkeypatch.setattr(modules, "_builds", [])
    monkeypatch.setattr(env, "FLASHINFER_AOT_DIR", tmp_path / "prebuilt")
    monkeypatch.setattr(core, "check_cuda_arch", lambda: None)
    monkeypatch.delenv("FLASHINFER_DISABLE_JIT", raising=False)
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "8.9")
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    for library in "libcuda.so", "libcudart.so":  # which every module is linked to, and these make no use of
        (tmp_path / library).write_text("/* an empty linker script */")
    return modules


def module_of(modules, source, loaded):
    return modules._module(
        lambda: modules.JitSpec(source.stem, [source], [], [], [], []), lambda: loaded.append(source), ()
    )


def test_a_module_is_built_while_its_caller_goes_on_and_is_at_hand_the_next_time(modules, tmp_path):
    source, loaded = tmp_path / "small.cc", []
    source.write_text("int one() { return 1; }")
    with modules.FileLock(modules.JitSpec("small", [], [], [], [], []).lock_path):  # as another rank would hold it
        first = module_of(modules, source, loaded)
        assert not first.done()
    modules.wait_for_builds()
    assert module_of(modules, source, loaded).done() and loaded == [source, source]


def test_a_failed_build_quotes_the_compiler(modules, tmp_path):
    (tmp_path / "broken.cc").write_text("#error no such luck")
    with pytest.raises(modules.BuildFailed, match="no such luck"):
        module_of(modules, tmp_path / "broken.cc", []).result()


def test_where_building_is_disabled_only_a_prebuilt_module_is_loaded(modules, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    (tmp_path / "prebuilt/given").mkdir(parents=True)
    (tmp_path / "prebuilt/given/given.so").touch()
    loaded = []
    assert module_of(modules, tmp_path / "given.cc", loaded).done()
    with pytest.raises(modules.BuildFailed, match="FLASHINFER_DISABLE_JIT"):
        module_of(modules, tmp_path / "absent.cc", loaded).result()
    assert loaded == [tmp_path / "given.cc"]


def test_a_build_ends_with_the_process_that_started_it(modules):
    build = [sys.executable, "-IS", "-c", modules.IN_BACKGROUND, "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(["sh", "-c", '"$@" & wait', "sh", *build], stdout=subprocess.PIPE) as parent:
        compiler = psutil.Process(int(parent.stdout.readline()))
        assert compiler.nice() == min(os.nice(0) + 10, 19)
        parent.kill()
        assert parent.stdout.read() == b""  # the last one that could write to it has gone


@pytest.mark.parametrize("backend", ["fa2", "fa3"])
def test_of_the_prefill_kernels_only_the_paged_and_causal_one_is_built(modules, backend):
    types = torch.float16, torch.float16, torch.float16, torch.int32
    spec = modules._causal_paged_prefill.__wrapped__(backend, *types, 64, 64, 0, False, False, False)
    [kernels] = (text for path in spec.sources if "template cudaError_t" in (text := path.read_text()))
    assert "WithPagedKVCache" in kernels and "MaskMode::kCausal" in kernels
    assert len(spec.sources) == modules.SOURCES
    assert len(modules.prefill.gen_batch_prefill_module(backend, *types, 64, 64, 0, False, False, False).sources) == 10
