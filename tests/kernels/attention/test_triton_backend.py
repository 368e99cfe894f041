"""The Triton attention against the reference, on random steps: split, shared, with draft tokens, and from a graph."""

import random

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.attention import SHAPES, compare
from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, assert_near, normal
from loramux.app.doctor.checks.random_steps import PAGE, paged_step, random_cache
from loramux.kernels.attention.auto_backend import AutoAttention
from loramux.kernels.attention.metadata import MOST_BEHIND, CacheView
from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.attention.triton_backend import TritonAttention
from tests.support.kernels.attention_steps import random_sequences

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
LLAMA = SHAPES["Llama's heads"]


def workspace():
    return torch.full((16 << 20,), torch.nan, device=DEVICE).view(torch.uint8)


def with_behind(rng, sequences):
    """The step, planned with upper bounds on its lengths."""
    behind = [rng.choice([0, 1, MOST_BEHIND]) for _ in sequences]
    longer = [(new, length + more, *ends) for (new, length, *ends), more in zip(sequences, behind, strict=True)]
    return paged_step(longer, DEVICE)._replace(behind=torch.tensor(behind, dtype=torch.int32, device=DEVICE))


@pytest.mark.parametrize("seed", range(2 * len(SHAPES) if ON_GPU else len(SHAPES)))
def test_random_steps(seed):
    rng, shape = random.Random(seed), [*SHAPES.values()][seed % len(SHAPES)]
    torch.manual_seed(seed)
    sequences = random_sequences(rng, *((24 if seed < len(SHAPES) else 3, 5000, 150) if ON_GPU else (4, 200, 8)))
    shape = shape if ON_GPU or seed else shape._replace(softcap=3.0)
    backend = TritonAttention(shape, PAGE, 8192, DEVICE, workspace=workspace())
    backend.balance = backend.balance._replace(item_cost=0, tile_cost=0, shortest=0, token_cost=0, pieces=12)
    compare(backend, shape, with_behind(rng, sequences))


@needs_gpu
@pytest.mark.parametrize("balanced", [False, True])
def test_one_graph_replays_any_step_of_its_rows(balanced):
    rng, rows = random.Random(0), 48
    pages, behind = torch.zeros(2, 1 << 15, dtype=torch.int32, device=DEVICE)
    queries, out = normal(2, rows, LLAMA.heads, LLAMA.width)
    cache = normal(2, 1 << 14, PAGE, LLAMA.kv_heads, LLAMA.width)
    backend = AutoAttention(LLAMA, PAGE, rows, workspace()) if balanced else TritonAttention(LLAMA, PAGE, rows, DEVICE)
    backend.plan(paged_step([(1, 1)] * rows, DEVICE)._replace(pages=pages[:rows], behind=behind), fixed=True)
    backend.run(queries, cache, out, CacheView())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backend.run(queries, cache, out, CacheView())
    for count in 1, 2, 5, 9, 9, 9:
        sequences = random_sequences(rng, count, 9000, 5)
        step = with_behind(rng, sequences + [(1, 1)] * (rows - sum(each[0] for each in sequences)))
        own = random_cache(step, LLAMA)
        cache[:, : own.shape[1]], pages[: len(step.pages)], behind[: len(step.behind)] = own, step.pages, step.behind
        backend.plan(step._replace(decoding=len(step.lengths), pages=pages, behind=behind), fixed=True)
        graph.replay()
        reference, expected = TorchAttention(LLAMA, PAGE), torch.empty_like(out, dtype=torch.float32)
        reference.plan(step, fixed=False)
        reference.run(queries.float(), own, expected, CacheView())
        assert_near(out, expected.to(DTYPE), roundings=2)


@needs_gpu
def test_prompts_that_are_divided_between_the_kernels():
    from loramux.kernels.compiling.flashinfer_modules import wait_for_builds  # needs the `cuda` extra

    backend, decoding = AutoAttention(LLAMA, PAGE, 4096, workspace()), [(1, 1100 + n, 1024) for n in range(20)]
    wait_for_builds()
    for prompts in [(600, 20_000)], [(128, 4224, 1024)], [(30, 30), (1500, 1500), (700, 9000)], [(2, 2)], []:
        compare(backend, LLAMA, paged_step(decoding + prompts, DEVICE))
    compare(backend, LLAMA, paged_step([(2000, 2000)], DEVICE))
