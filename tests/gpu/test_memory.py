"""On a GPU: the shared pool, and sleep and wake."""

from functools import partial

import pytest
import torch

from loramux.app.common.messages import MEMORY_PARTS, Sleep, Wake
from loramux.app.engine.runner.cuda_graphs import CudaGraphs
from loramux.app.engine.runner.device_memory import MIB
from loramux.app.engine.runner.gpu_plan import GpuPlan
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Result
from tests.support.engine.memory import NAMES, contend, record_resizes, sleep_and_wake
from tests.support.engine.pauses import order
from tests.support.engine.wide_llama import RANKS, SCORED, errors

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("base", [None], indirect=True, scope="module"),
]
KIND, PARTS = RANKS["rank 16"], list(MEMORY_PARTS)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return KIND.write(base.folder, tmp_path_factory.mktemp("adapter"))


def serve_shared(base, adapter, monkeypatch, adapters, kv, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(GpuPlan, "_split", lambda *_: (adapters, kv))
        return base.serve(dict.fromkeys(NAMES, adapter), adapter_memory=None, kv_memory=None, **settings)


def replies(base, harness, salt):
    """From a step without a graph, piecewise graphs and full ones, each with adapters and without."""
    results = []
    for length, name in (900, NAMES[0]), (900, None), (50, NAMES[0]), (50, None):
        prompts = [Kind().prompt(base.folder, length, seed) for seed in range(3)]
        results += harness.run(harness.request(ids, name, cache_salt=salt, seed=1, **SCORED) for ids in prompts)
    return results


def bits(results):
    return [(each.tokens, each.logprobs.tolist()) for each in results]


def is_mapped(address):
    from cuda.bindings import driver

    status, memory = driver.cuMemRetainAllocationHandle(address)
    if mapped := status == driver.CUresult.CUDA_SUCCESS:
        driver.cuMemRelease(memory)
    return mapped


def assert_as_close_as_peft(base, adapter, results):
    for folder in adapter, None:
        own = [each for each in results if bool(each.request.adapter) == bool(folder)]
        ours, theirs = errors(base, KIND if folder else Kind(), folder, own)
        assert ours <= 2 * theirs


def test_a_sleep_unmaps_the_memory_and_the_same_graphs_then_give_the_same_bits(base, adapter, monkeypatch):
    from loramux.app.engine.runner import virtual_memory

    harness = base.serve({NAMES[0]: adapter})
    runner, before = harness.engine.runner, bits(replies(base, harness, ""))
    monkeypatch.delattr(CudaGraphs, "capture")
    graphs = runner.memory._segments("kv_cache")[0].start
    places = [runner.decoder.head.data_ptr(), runner.pool.arena.data_ptr(), runner.kv.paged[0].data_ptr(), graphs]
    for turn in range(2):
        order(harness, Sleep(-1, PARTS))
        asleep = list(map(is_mapped, places))
        torch.full((1 << 28,), torch.nan, device="cuda")  # as a trainer would
        order(harness, Wake(-2, ["weights"]))
        half_awake = list(map(is_mapped, places))
        order(harness, Wake(-3, ["kv_cache"]))
        assert (asleep, half_awake) == ([False] * 4, [True, False, False, False]) and all(map(is_mapped, places))
        assert bits(replies(base, harness, str(turn))) == before

    map_memory, mapped = virtual_memory.map_memory, []

    def run_out(extent):
        if len(mapped) == 3:
            raise torch.OutOfMemoryError
        map_memory(extent)
        mapped.append(extent.start)

    order(harness, Sleep(-1, PARTS))
    with monkeypatch.context() as patch:
        patch.setattr(virtual_memory, "map_memory", run_out)
        harness.results[-4] = refused = Result(None)
        harness.engine.handle(Wake(-4, PARTS))
        harness.run()
    left = list(map(is_mapped, mapped))
    order(harness, Wake(-5, PARTS))
    assert refused.failure.code == "memory_unavailable" and left == [False] * 3
    assert bits(replies(base, harness, "last")) == before


def test_pages_that_move_for_adapters_and_sequences_that_sleep_give_pefts_results(base, adapter, monkeypatch):
    harness = serve_shared(base, adapter, monkeypatch, 12 * MIB, 12 * MIB)
    resizes = record_resizes(harness)
    results = contend(harness, 1000) + contend(harness, 990, partial(sleep_and_wake, harness))
    assert any(change < 0 for change, _ in resizes) and any(change > 0 and moved for change, moved in resizes)
    assert_as_close_as_peft(base, adapter, results)


def test_with_deterministic_a_shared_pool_and_sleeps_change_no_bit(base, adapter, monkeypatch):
    host_tier = {"host_kv_memory": 64 * MIB}
    shared = serve_shared(base, adapter, monkeypatch, 12 * MIB, 12 * MIB, deterministic=True, **host_tier)
    found = [bits(contend(shared, 1000, *between)) for between in ((), (), [partial(sleep_and_wake, shared)])]
    assert found == [bits(contend(base.serve(dict.fromkeys(NAMES, adapter), deterministic=True), 1000))] * 3


def test_pages_more_than_2_to_the_32_values_into_the_pool_give_pefts_results(base, adapter, monkeypatch):
    harness = serve_shared(base, adapter, monkeypatch, 256 * MIB, 8192 * MIB, max_running=64)
    kv, results = harness.engine.runner.kv, replies(base, harness, "")
    prompts = [Kind().prompt(base.folder, 40, seed) for seed in range(64)]  # enough rows for the Triton backend
    results += harness.run(harness.request(ids, NAMES[0], **SCORED) for ids in prompts)[-2:]
    [place] = kv.places([100]).tolist()
    assert place * kv.paged[0].stride(1) > 2**32 and kv.paged[0][0, place].any()
    harness.engine.runner.memory.release(["kv_cache"])  # or it would stay until the next engine starts
    assert_as_close_as_peft(base, adapter, results)
