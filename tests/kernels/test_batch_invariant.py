"""Batch invariance: each operation gives a row the same bits among any others, and agrees with its reference.

On a GPU these run at an 8B model's shapes. The dense GEMMs need one.
"""

import random
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton", reason="Triton has no build for this platform")


from benchmarks.batch_invariant import CANDIDATES
from loramux.app.doctor.checks.attention import SHAPES, random_view
from loramux.app.doctor.checks.gemm import INVARIANT_FORMS, check_invariant, invariant_gemm
from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, PLATFORM, assert_near, normal
from loramux.app.doctor.checks.random_adapters import place, random_adapter, segments_of
from loramux.app.doctor.checks.random_experts import MoERig, MoESizes, PairRanks
from loramux.base_model.specs.linear import LinearSpec, Slice
from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.gemm.dense import in_blocks
from loramux.kernels.lora import table
from loramux.kernels.lora.sgmv import expand, shrink
from loramux.kernels.tuning.lora import invariant_tilings
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.triton_backend import TritonBackend
from tests.support.kernels.interpreter import tensor_core_sums  # noqa: F401

pytestmark = pytest.mark.usefixtures("tensor_core_sums")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
COUNTS = [1, 3, 16, 17, 40, 64, 100, 200, 576, 1100] if ON_GPU else [1, 3, 17, 70]


def differing(function, *tensors):
    """The counts of last rows that `function` treats otherwise than it does among all."""
    whole = function(*tensors)
    return [n for n in COUNTS if not function(*(x[-n:].clone() for x in tensors)).equal(whole[-n:])]


@pytest.mark.parametrize("case", SHAPES)
def test_attention_in_any_chunks(case):
    heads, kv_heads, width, window, *_ = shape = SHAPES[case]
    view = random_view(shape)
    rng, length, count = random.Random(case), *((700, 44) if ON_GPU else (75, 5))
    torch.manual_seed(0)
    pages = torch.randperm(count, device=DEVICE).int()
    queries, cache = normal(length, heads, width), normal(2, count, 16, kv_heads, width)
    cache[:, pages[-1], length % 16 :] = torch.nan
    cache = cache.to(shape.cache_dtype)

    def attend(attention, chunks, fixed=False, cache=cache):
        """Each chunk, from a start to an end, is a sequence of its own on the same pages."""
        starts, ends = np.array(chunks, np.int32).T
        positions = torch.cat([torch.arange(*chunk) for chunk in chunks])
        firsts = np.maximum(starts + 1 - (window or length), 0) // 16  # the pages before a window are not listed
        listed = AttentionMetadata(
            0, ends - starts, ends - 16 * firsts, np.append(firsts, 0), pages, skipped=16 * firsts
        )
        attention.plan(listed, fixed)
        out = torch.full_like(queries[positions], torch.nan)
        attention.run(queries[positions], cache, out, view)
        return positions, out

    ours = TritonAttention(shape, 16, length, DEVICE)
    _, whole = attend(ours, [(0, length)])
    assert_near(whole, attend(TorchAttention(shape, 16), [(0, length)], cache=cache.float())[1], roundings=2)
    cuts = [0, *sorted(rng.sample(range(1, length), 3)), length]
    chunks = list(pairwise(cuts))
    decoded = [(n, n + 1) for n in (range(length) if ON_GPU else [0, 31, 64, length - 1])]
    for name, step, fixed in [("chunks", chunks[::-1], False), ("decoded", decoded, True), ("one", chunks[-1:], True)]:
        positions, found = attend(ours, step, fixed)
        assert found.equal(whole[positions]), name


@needs_gpu
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (28672, 4096)])
@pytest.mark.parametrize("form", [*INVARIANT_FORMS, *["block fp8"] * PLATFORM.has_fp8])
def test_gemms_of_any_number_of_rows(form, outputs, inputs):
    torch.manual_seed(0)
    check_invariant(form, outputs, inputs, [1300])
    assert differing(invariant_gemm(form, outputs, inputs)[0], normal(1300, inputs)) == []


@needs_gpu
def test_every_candidate_tile_gives_the_same_bits():
    (ours, _), x = invariant_gemm("fp8", 4096, 14336), normal(300, 14336)
    assert [tiles for tiles in CANDIDATES if not ours(x, tiles=tiles).equal(ours(x))] == []


def mixes(rank, rng, most):
    """Steps as (rows, rank), each with the place of a run of the given rank."""
    yield [(1, rank)], 0
    for count in most:
        mix = [(rng.choice([1, 1, 2, count]), rng.choice([0, 1, 7, 16, 33])) for _ in range(min(count, 6))]
        mix.insert(at := rng.randrange(1, len(mix) + 1), (rng.choice([1, 3, count]), rank))
        yield mix, at


@pytest.mark.parametrize("rank", [7, 16, 33] if ON_GPU else [16])
def test_shrink_and_expand_beside_any_neighbours(rank):
    slices = (Slice("", 1024),) * 3 if ON_GPU else (Slice("", 64),)
    spec = LinearSpec(0, "qkv", 4096 if ON_GPU else 320, slices, False)
    torch.manual_seed(0)
    rng = random.Random(rank)
    adapters = {each: random_adapter([spec], each, rng, general=False) for each in (1, 7, 16, 33)}
    (arena, residents), own = place(adapters, [spec], DTYPE, DEVICE), normal(spec.inputs)
    backend, sums, deltas = TritonBackend(arena, Capacity(4096, 8, 40), batch_invariant=True), [], []
    tilings = invariant_tilings(PLATFORM)
    for step, (mix, at) in enumerate(mixes(rank, rng, [2, 5, 9, 30, 100, 500] * 3 if ON_GPU else [2, 3])):
        runs, tiling = segments_of(mix, residents), tilings[step % len(tilings)]
        row, x, delta = runs[at].end - 1, normal(runs[-1].end, spec.inputs), normal(runs[-1].end, spec.outputs)
        x[row], plan = own, backend.prepare(runs, len(x), tiling).plan
        plan.shrunk.zero_()
        shrink(plan, 0, len(spec.slices), x, tiling, tiling.launches["shrink_qkv"])
        expand(plan, 0, spec.widths, delta, tiling, tiling.launches["expand_qkv"])
        sums.append(plan.shrunk[row * table.MAX_SLICES * int(plan.header[1]) :][:rank].clone())
        deltas.append(delta[row])
    expected = [
        pair.scale * pair.b.float() @ (pair.a.float() @ own.float())
        for pair in residents[rank].adapter.updates[0].pairs
    ]
    assert_near(deltas[0][None], torch.cat(expected).to(DTYPE)[None], roundings=2)
    assert [n for n, each in enumerate(sums) if not each.equal(sums[0])] == [], "shrink"
    assert [n for n, each in enumerate(deltas) if not each.equal(deltas[0])] == [], "expand"


@needs_gpu
@pytest.mark.parametrize("form", ["fp8", "block fp8", "16 bits", "packed int4"])
def test_experts_beside_any_neighbours(form):
    torch.manual_seed(0)
    ranks = {rank: PairRanks(rank, rank, rank, rank) for rank in (1, 7, 16, 33)}
    rig = MoERig(MoESizes(2048, 768, 32, 8), form, ranks.values(), 4096, DEVICE, DTYPE)
    rig.backend._batch_invariant, own, failed = True, rig.normal(1), []
    for rank in (0, 16, 33):
        found = []
        for mix, at in mixes(rank, random.Random(rank), [2, 9, 30, 100, 500]):
            x, row = rig.normal(sum(count for count, _ in mix)), sum(count for count, _ in mix[:at])
            x[row] = own
            found.append(rig.adapted(x, [(count, [*ranks].index(r) if r else None) for count, r in mix])()[row].cpu())
        failed += [(rank, n) for n, each in enumerate(found) if not each.equal(found[0])]
    assert failed == []


@needs_gpu
def test_torch_calls_of_the_embedding_and_head():
    torch.manual_seed(0)
    x, gain, a, b = normal(1300, 4096), normal(4096), normal(16, 4096), normal(32003, 16)
    assert differing(lambda x: functional.rms_norm(x, gain.shape, gain, 1e-5), x) == []
    assert differing(partial(in_blocks, lambda x: x @ a.T @ b.T), x) == []
    assert differing(partial(in_blocks, lambda x: torch.addmm(x.float(), x[:, :16].float(), a.float())), x) == []
