"""The kernel for attention among an image's tokens. On a GPU, at Gemma's widths."""

from functools import partial

import numpy as np
import torch

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, FP8, ON_GPU, PLATFORM, Checks, assert_near, normal
from loramux.kernels.attention import two_way, two_way_kernel
from loramux.kernels.attention.metadata import AttentionShape, CacheView

RUNS = np.array([[1, 41, 0, 0], [45, 35, 70, 3]], np.int32)  # as `two_way.AttendRuns` takes them


def check_two_way(window: int | None, cached: torch.dtype) -> None:
    heads, width = (8, 256 if window else 512) if ON_GPU else (2, 16)
    shape = AttentionShape(heads, heads // 2, width, window, width**-0.5, DTYPE, cached)
    view = CacheView(0.5, 2.0) if cached == FP8 else CacheView()
    queries, cache = normal(82, heads, width), normal(2, 10, 16, heads // 2, width).to(cached)
    pages, (found, expected) = torch.randperm(10, device=DEVICE).int(), queries.new_ones(2, *queries.shape)
    two_way_kernel.attend_runs(RUNS, pages, queries, cache, found, view, shape)
    two_way.attend_runs(RUNS, pages, queries, cache, expected, view, shape)
    assert_near(found, expected, 2)


CHECKS: Checks = {
    "attention within images": partial(check_two_way, None, DTYPE),
    "attention within images: a window": partial(check_two_way, 9, FP8 if ON_GPU and PLATFORM.has_fp8 else DTYPE),
}
