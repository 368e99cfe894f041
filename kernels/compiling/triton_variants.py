"""Compiles the variants of Triton's kernels side by side, where it would compile each at its first launch."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import structlog
from triton import AsyncCompileMode
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from loramux.kernels.host import processors

MOST_THREADS = 8  # a part of each compilation is Python, so more would only wait for each other
SECONDS = 2.0  # between two lines of the log

log = structlog.get_logger()


@contextmanager
def rehearsal() -> Iterator[None]:
    """Within this, a launch of a Triton kernel runs nothing, and starts compiling that variant. Its end waits for all.

    Torch's own operations do run, on whatever their inputs held before, so none may index by a kernel's result.
    """
    launch, asked, started = JITFunction.run, set(), time.perf_counter()

    def compile_only(kernel: JITFunction, *args: Any, grid: object, warmup: bool, **options: Any) -> None:
        *_, bind = kernel.device_caches[driver.active.get_current_device()]
        variant = kernel, repr(bind(*args, **options)[1:])
        if variant not in asked:  # until it is compiled, Triton would take ten times as long to find that out
            asked.add(variant)
            launch(kernel, *args, grid=grid, warmup=True, **options)

    with _Compilers() as compilers, AsyncCompileMode(compilers):
        JITFunction.run = compile_only
        try:
            yield
        finally:
            JITFunction.run = launch
        listed = time.perf_counter()
        while waiting := wait(compilers.jobs, SECONDS).not_done:
            log.info("compiling kernels", done=len(compilers.jobs) - len(waiting), of=len(compilers.jobs))
    seconds = {"listing_seconds": round(listed - started, 1), "seconds": round(time.perf_counter() - started, 1)}
    log.info("kernels compiled", variants=len(compilers.jobs), **seconds)


class _Compilers(ThreadPoolExecutor):
    """Each job compiles a variant, and then the C function that launches it."""

    def __init__(self) -> None:
        super().__init__(min(processors(), MOST_THREADS), "triton")
        self.jobs: list[Future[Any]] = []

    def submit(self, compile_variant: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        def job() -> Any:
            kernel = compile_variant()
            driver.active.launcher_cls(kernel.src, kernel.metadata)  # which stays in Triton's cache
            return kernel

        self.jobs.append(super().submit(job))
        return self.jobs[-1]
