"""The attention backends, on steps in which some sequences decode, some have a prompt, and some share a prefix."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, FP8, ON_GPU, PLATFORM, Checks, assert_near, normal
from loramux.app.doctor.checks.random_steps import PAGE, paged_step, random_cache
from loramux.base_model.layers.attention_backend import AttentionBackend, AttentionResources
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.attention.sinks import apply_sinks
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.mla.reference import TorchMLA

STEP = [(1, 700), (1, 1), (1, 33), (90, 90), (50, 301)] if ON_GPU else [(1, 37), (9, 20)]
SHARING = (
    [(1, 9000), *[(1, 1300 + n, 512, 1024 + 256 * (n % 2)) for n in range(37)], (4, 600, 512), (50, 800, 512), (9, 9)]
    if ON_GPU
    else [(1, 270), (1, 200, 192), (2, 230, 192), (1, 193, 192), (3, 3)]
)


def _shape(heads: int, kv_heads: int, width: int, window: int | None = None, fp8: bool = False) -> AttentionShape:
    return AttentionShape(heads, kv_heads, width, window, width**-0.5, DTYPE, FP8 if fp8 else DTYPE)


LLAMA = _shape(32, 8, 128) if ON_GPU else _shape(4, 1, 16)
SHAPES = {"Llama's heads": LLAMA, "a window and sinks": _shape(64, 8, 64, 128) if ON_GPU else _shape(6, 2, 16, 21)}
if PLATFORM.has_fp8:
    SHAPES["an FP8 cache"] = _shape(28, 4, 128, fp8=True) if ON_GPU else _shape(1, 1, 32, fp8=True)
if ON_GPU:
    SHAPES |= {"heads of 256": _shape(8, 4, 256, 70), "heads of 512": _shape(16, 1, 512)}
    SHAPES["a cap on scores"] = _shape(8, 8, 128)._replace(softcap=3.0)


def random_view(shape: AttentionShape) -> CacheView:
    """Narrow heads with a window have sinks, as gpt-oss's do."""
    sinks = normal(shape.heads).float() + 2 if shape.window and shape.width <= 64 else None
    return CacheView(0.5, 2.0, sinks) if shape.cache_dtype == FP8 else CacheView(sinks=sinks)


def _step() -> tuple[AttentionMetadata, AttentionResources]:
    step = paged_step(STEP, DEVICE)
    return step, AttentionResources(step.pages, PAGE, int(step.new_tokens.sum()), len(STEP))


def _attend(
    backend: AttentionBackend, step: AttentionMetadata, queries: Tensor, cache: Tensor, width: int, *view: CacheView
) -> Tensor:
    out = queries.new_full((*queries.shape[:2], width), torch.nan)
    backend.plan(step, fixed=False)
    backend.run(queries, cache, out, *view)
    return out


def compare(backend: AttentionBackend, shape: AttentionShape, step: AttentionMetadata) -> None:
    """The queries are large, so that a few keys outweigh the others, and the parts of a split row differ in weight."""
    queries, view = 2 * normal(int(step.new_tokens.sum()), shape.heads, shape.width), random_view(shape)
    cache = random_cache(step, shape)
    expected = _attend(TorchAttention(shape, PAGE), step, queries.float(), cache, shape.width, view)
    assert_near(_attend(backend, step, queries, cache, shape.width, view), expected.to(DTYPE), roundings=2)


def check_invariant(shape: AttentionShape) -> None:
    step, resources = _step()
    compare(TritonAttention(shape, PAGE, resources.tokens, DEVICE), shape, step)


def check_balanced(shape: AttentionShape) -> None:
    step, workspace = paged_step(SHARING, DEVICE), torch.empty(64 << 20, dtype=torch.uint8, device=DEVICE)
    compare(TritonAttention(shape, PAGE, int(step.new_tokens.sum()), DEVICE, workspace=workspace), shape, step)


def check_flashinfer(shape: AttentionShape) -> None:
    from loramux.kernels.attention.flashinfer_backend import FlashInferAttention  # needs the `cuda` extra

    step, resources = _step()
    compare(FlashInferAttention(shape, PAGE, resources.workspace(shape)), shape, step)


def check_flashinfer_mla(rank: int = 512, rotary: int = 64) -> None:
    from loramux.kernels.mla.flashinfer_backend import FlashInferMLA

    (step, resources), shape = _step(), _shape(16, 1, rank + rotary)
    queries, cache = normal(resources.tokens, shape.heads, shape.width), normal(1, len(step.pages), PAGE, shape.width)
    found = _attend(FlashInferMLA(shape, rank, PAGE, resources.workspace()), step, queries, cache, rank)
    assert_near(found, _attend(TorchMLA(shape, PAGE), step, queries, cache, rank), roundings=2)


def check_sinks() -> None:
    """Both ways to attend with sinks, against a softmax that has them as one more column."""
    queries, cache, sinks = normal(5, 20, 16), normal(2, 1, 5, 1, 16), 2 * normal(20).float()
    (keys, values), future = cache.float().view(2, 5, 16), torch.ones(5, 5, device=DEVICE).bool().triu(1)[:, None]
    scores = (queries.float() @ keys.T / 4).masked_fill(future, -torch.inf)
    expected = (torch.cat([scores, sinks[:, None].expand(5, 20, 1)], 2).softmax(2)[..., :5] @ values).to(DTYPE)
    out = (scores.softmax(2) @ values).to(DTYPE)
    apply_sinks(out, scores.logsumexp(2) / math.log(2), sinks)
    assert_near(out, expected, 2)
    five, page = np.array([5], np.int32), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    step = AttentionMetadata(0, five, five, np.array([0, 1], np.int32), page)
    found = _attend(TorchAttention(_shape(20, 1, 16), 5), step, queries, cache, 16, CacheView(sinks=sinks))
    assert_near(found, expected, 3)


CHECKS: Checks = {f"attention: deterministic, {name}": partial(check_invariant, each) for name, each in SHAPES.items()}
CHECKS |= {f"attention: split and shared, {name}": partial(check_balanced, each) for name, each in SHAPES.items()}
CHECKS["attention: sinks"] = check_sinks
FLASHINFER_CHECKS: Checks = {
    "FlashInfer: attention": partial(check_flashinfer, LLAMA),
    "FlashInfer: latent attention": check_flashinfer_mla,
}
