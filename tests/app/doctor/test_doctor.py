"""`loramux doctor`, as a user runs it. tests/kernels/test_references.py runs each of its kernels' checks."""

import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from loramux.app.cli.main import app
from loramux.app.doctor import machine, runner
from loramux.app.doctor.report import redacted
from tests.support.kernels.sources import kernel_names
from tests.support.paths import ROOT
from tests.support.server.fake_driver import with_driver  # noqa: F401

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def by_name(output):
    report = json.loads(output)
    return report, {each["name"]: (each["status"], each["detail"]) for each in report["checks"]}


@pytest.fixture
def doctor(monkeypatch):
    """Runs the command in this process, with workers that have the fault."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(machine, "compilers", lambda card: [])  # they would change this process's environment
    monkeypatch.setattr(runner, "MOST_WORKERS", 1)

    def run(*flags, fault=None):
        if fault:
            monkeypatch.setattr(runner, "COMMAND", (sys.executable, "-m", "tests.support.kernels.faulty_doctor", fault))
        return CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)

    return run


@no_gpu
def test_without_a_gpu_it_reports_the_rest_and_says_so(doctor):
    result = doctor()
    assert result.exit_code == 0
    assert result.stdout.endswith("Nothing failed. There is no GPU here. No kernel was run.\n")
    assert all(word in result.stdout for word in (f"torch {torch.__version__.partition('+')[0]}", "locked memory"))
    assert doctor("--device", "cuda").exit_code == 1


@pytest.mark.parametrize(
    ("driver", "name", "words"),
    [
        ({"cuda": 12040}, "driver", "for CUDA 12.4, is too old: the kernels need CUDA 13. Install driver 580"),
        ({"status": 803}, "driver", "shows no GPU: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"sm": 75}, "card 0", "Fake 0, sm_75, 58 SMs, 24.0 GiB. The kernels need Ampere"),
    ],
)
def test_a_driver_or_card_that_cannot_serve_fails(with_driver, tmp_path, driver, name, words):  # noqa: F811
    done = with_driver("doctor", "--json", CUDA_HOME=str(tmp_path), **driver)
    report, found = by_name(done.stdout)
    assert (done.returncode, report["ok"], found[name][0], found["all"][0]) == (1, False, "failed", "skipped")
    assert words in found[name][1]
    assert found["nvcc"][0] == ("failed" if report["gpu"] else "warning")


def test_a_compiler_that_cannot_build_for_the_card_fails(monkeypatch, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 11.5" && exit\necho "Unsupported $1" >&2; exit 1')
    nvcc.chmod(0o755)
    monkeypatch.setattr(machine, "prepare_extra", lambda: None)
    monkeypatch.setattr(machine, "prepare_nvcc", lambda: str(nvcc))
    [without], [beside] = (
        [each for each in machine.compilers(card) if each.name == "nvcc"]
        for card in (None, machine.Gpu("B200", (10, 0), 148, 1))
    )
    assert (without.status, beside.status) == ("ok", "failed")
    assert without.detail.endswith("release 11.5") and beside.detail.endswith("Unsupported -arch=sm_100")


def test_little_shared_memory_is_named_beside_several_cards(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(machine, "LEAST_SHARED_MEMORY", 1 << 60)
    statuses = [each.status for cards in (1, 2) for each in machine.limits(cards) if each.name == "/dev/shm"]
    assert statuses == ["ok", "warning"]


@pytest.mark.parametrize("workers", [1, 3])
def test_it_goes_on_past_crashes_and_errors_and_prints_no_secret(doctor, monkeypatch, capfd, workers):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    monkeypatch.setattr(runner, "MOST_WORKERS", workers)
    monkeypatch.setattr(runner, "processors", lambda: workers)
    result = doctor("--device", "interpreter", "--only", "BAD", "--only", "good", "--json", fault="mishaps")
    report, found = by_name(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    how, written = found["bad: crash"][1].splitlines()
    assert how.startswith("The process crashed: Killed") and written == "Assertion failed in a compiler, with ***"
    assert found["bad: spoil"] == ("failed", "RuntimeError: an illegal memory access\nValueError: at redis://***@there")
    assert found["bad: differ"] == ("failed", "ZeroDivisionError: division by zero")
    assert [found[f"good: {n}"] for n in range(8)] == [("ok", "")] * 8
    assert capfd.readouterr() == ("", "")


def test_a_check_that_hangs_is_ended(doctor, monkeypatch):
    monkeypatch.setattr(runner, "CHECK_SECONDS", 0.1)
    result = doctor("--device", "interpreter", "--only", "stuck", fault="mishaps")
    assert result.exit_code == 1
    assert "FAILED stuck It did not end in 0.1 s." in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("fault", "words"), [("no_torch", "could not start. ModuleNotFoundError"), ("mishaps", "No check has 'typo'")]
)
def test_having_run_nothing_is_a_failure(doctor, fault, words):
    result = doctor("--device", "interpreter", "--only", "typo", fault=fault)
    assert result.exit_code == 1 and words in result.stdout


@pytest.mark.soak
def test_a_wrong_kernel_is_caught_and_the_others_pass(doctor):
    pytest.importorskip("triton")
    only = "--only=activation: silu, 48", "--only=experts: 16 bits", "--only=RoPE: tiny", "--only=gate: sigmoid"
    result = doctor("--device", "interpreter", "--json", *only, fault="wrong_activation")
    _, found = by_name(result.stdout)
    assert result.exit_code == 1
    for name in "activation: silu, 48 wide", "experts: 16 bits":
        assert found[name][0] == "failed" and "rows differ from the reference" in found[name][1]
    assert found["RoPE: tiny"] == found["gate: sigmoid"] == ("ok", "")


@no_gpu
def test_every_kernel_is_run_by_some_check(monkeypatch):
    """Kernels are only noted here, and results are not compared."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from loramux.app.doctor.checks import catalog, numerics

    launched = set()
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda self, *_, **__: launched.add(self.fn.__name__))
    monkeypatch.setattr(torch.testing, "assert_close", lambda *_, **__: None)
    monkeypatch.setattr(numerics, "_assert_within", lambda *_: None)
    monkeypatch.setattr(torch, "empty", torch.zeros)  # a check may index by a result
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    for name in [name for name in sys.modules if name.startswith(f"{numerics.__package__}.")]:
        monkeypatch.setattr(sys.modules[name], "expect", lambda *_: None, raising=False)
    for check in catalog.CHECKS.values():
        check()
    assert launched == kernel_names()


def test_the_home_folder_is_not_named(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert redacted("/home/ann/.cache, /home/anna and /srv/home/ann") == "~/.cache, /home/anna and /srv/home/ann"
