"""Builds FlashInfer's modules in the background, side by side, with only the kernels that we run.

`MAX_JOBS` says how many compilers may run at once. The modules go to FlashInfer's own cache, under its own locks.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from typing import Any

import structlog
import torch
from filelock import FileLock
from flashinfer import prefill
from flashinfer.jit import JitSpec, gen_batch_mla_module, gen_batch_prefill_module
from flashinfer.mla import _core as mla

from loramux.kernels.host import processors
from loramux.kernels.platform import Platform

SOURCES = 3  # of each module, which are compiled at once
CAUSAL = 1  # FlashInfer's number for that mask
# Runs a command that gives way to serving, and that gets SIGTERM when this process ends, however it does.
IN_BACKGROUND = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
os.nice(10)
os.execvp(sys.argv[1], sys.argv[1:])
"""

log = structlog.get_logger()
_ours: set[tuple[Any, ...]] = set()  # the arguments of the modules that `prefill_module` was asked for
_builds: list[Future[None]] = []


class BuildFailed(Exception):
    """The message ends with what the compiler said."""


def prefill_module(
    dtype: torch.dtype, cache_dtype: torch.dtype, width: int, windowed: bool, capped: bool, platform: Platform
) -> Future[None]:
    """Done once such prompts can be planned without a wait. That is at once if it was built before."""
    options = 0, windowed, capped, False  # it adds no positions, and sums in float32
    arguments = backend_of(platform), dtype, cache_dtype, dtype, torch.int32, width, width, *options
    _ours.add(arguments)
    return _module(_causal_paged_prefill, prefill.get_batch_prefill_module, arguments)


def mla_module(dtype: torch.dtype, rank: int, rope_width: int, platform: Platform) -> Future[None]:
    arguments = backend_of(platform), dtype, dtype, dtype, torch.int32, rank, rope_width, False
    return _module(gen_batch_mla_module, mla.get_batch_mla_module, arguments)


def wait_for_builds() -> None:
    """For tests and benchmarks, which are to run the kernels that a server has once all builds have ended."""
    wait(_builds)


def backend_of(platform: Platform) -> str:
    return "fa3" if platform.is_hopper else "fa2"


@cache
def _causal_paged_prefill(*arguments: Any) -> JitSpec:
    """One of the eight files of kernels that FlashInfer would build, unless all of them are at hand."""
    whole = gen_batch_prefill_module(*arguments)
    if _is_built(whole):
        return whole
    *kernels, dispatch, binding = whole.sources
    [kept] = (path for path in kernels if "_paged_" in path.name and path.stem.endswith(f"_mask_{CAUSAL}"))
    lazy = [*(whole.extra_ldflags or ()), "-Wl,-z,lazy"]  # the others are then looked for only if they are called
    return replace(whole, name=f"{whole.name}_causal_paged", sources=[kept, dispatch, binding], extra_ldflags=lazy)


def _describe_prefill(*arguments: Any) -> JitSpec:
    """Any other user of FlashInfer in this process, such as a benchmark, may call the kernels that we leave out."""
    return (_causal_paged_prefill if arguments in _ours else gen_batch_prefill_module)(*arguments)


prefill.gen_batch_prefill_module = _describe_prefill  # where its wrapper asks what to load


@cache
def _module(describe: Callable[..., JitSpec], load: Callable[..., object], arguments: tuple[Any, ...]) -> Future[None]:
    spec = describe(*arguments)

    def build_and_load() -> None:
        try:
            _build(spec)
            load(*arguments)
        except Exception as error:  # there may be no one who waits for it
            log.error("A module of FlashInfer could not be built", module=spec.name, reason=str(error))
            raise

    if not _is_built(spec):
        _builds.append(_builders().submit(build_and_load))
        return _builds[-1]
    load(*arguments)
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _is_built(spec: JitSpec) -> bool:
    if spec.is_aot or not spec.is_compiled or os.environ.get("FLASHINFER_DISABLE_JIT"):  # which refuses its cache too
        return bool(spec.is_aot)
    spec.write_ninja()
    return "no work to do" in subprocess.run(["ninja", "-n"], cwd=spec.build_dir, capture_output=True, text=True).stdout


def _build(spec: JitSpec) -> None:
    if os.environ.get("FLASHINFER_DISABLE_JIT"):
        raise BuildFailed("FLASHINFER_DISABLE_JIT is set, and no package has it prebuilt.")
    started, said = time.perf_counter(), []
    log.info("building a module of FlashInfer", module=spec.name, compilers=min(_most_jobs(), SOURCES))
    with FileLock(spec.lock_path):  # another rank or server may be building it
        spec.write_ninja()
        command = [sys.executable, "-IS", "-c", IN_BACKGROUND, "ninja", f"-j{_most_jobs()}"]
        with subprocess.Popen(
            command, cwd=spec.build_dir, env=os.environ | {"NINJA_STATUS": "step %f of %t:"}, text=True,
            errors="replace", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        ) as ninja:  # fmt: skip
            for line in ninja.stdout or ():
                if line.startswith("step "):
                    log.info(f"building a module of FlashInfer: {line.partition(':')[0]}")
                else:
                    said.append(line)
    if ninja.returncode:
        raise BuildFailed(f"The compiler failed in {spec.build_dir}:\n{''.join(said)[-4000:]}")
    log.info("built a module of FlashInfer", module=spec.name, seconds=round(time.perf_counter() - started, 1))


def _most_jobs() -> int:
    asked = os.environ.get("MAX_JOBS", "")
    return int(asked) if asked.isdecimal() and int(asked) else processors()


@cache
def _builders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, _most_jobs() // SOURCES), "flashinfer")
