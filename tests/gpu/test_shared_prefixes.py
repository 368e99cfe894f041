"""Shared prefixes and uneven lengths on a GPU: our error against float32 PEFT is at most twice that of bfloat16's."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from loramux.kernels.attention import triton_backend
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Result
from tests.support.engine.wide_llama import DEVICE, KV_BYTES_A_TOKEN, RANKS, SCORED, SHAPE, Base, errors, rms
from tests.support.models.tiny import make_model
from tests.support.server.serving import serve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KINDS = {"r7": RANKS["rank 7"], "r64": RANKS["rank 64"], None: Kind()}
LONGEST, KV_MEMORY = 2600, 32_768 * KV_BYTES_A_TOKEN
SCORED_REPLIES = 8  # of each adapter, from the longest to the shortest


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The base, and the adapters' folders."""
    root = tmp_path_factory.mktemp("long")
    with torch.device(DEVICE):
        model = make_model(root / "model", dtype=torch.bfloat16, max_position_embeddings=4096, **SHAPE)
    return Base(model, model, None), {name: kind.write(model, root / name) for name, kind in KINDS.items() if name}


def traffic(model):
    """(adapter, prompt): a system prompt for each, groups of equal prompts after it, and very short and long ones."""
    rng, requests = random.Random(0), []

    def text(length):
        return Kind().prompt(model, length, rng.randrange(1 << 30))

    for name, system, group in zip(KINDS, (text(900), text(530), text(700)), (20, 5, 2), strict=True):
        requests += [(name, system + text(rng.randint(24, 200))) for _ in range(4)]
        requests += [(name, system + text(400))] * group + [(name, system + text(600))] * 3
        requests += [(name, text(24)), (name, text(LONGEST if name == "r7" else 1500))]
    rng.shuffle(requests)
    return requests


def check(base, folders, names, results):
    """The control must fail: the same replies, to prompts whose first third is another."""
    for name, kind in KINDS.items():
        own = [result for each, result in zip(names, results, strict=True) if each == name]
        own.sort(key=lambda result: -len(result.ids))
        own = own[:: -(-len(own) // SCORED_REPLIES)]
        ours, theirs = errors(base, kind, folders.get(name), own)
        third = [len(result.request.input_ids) // 3 for result in own]
        prompts = [[*r.request.input_ids[n : 2 * n], *r.request.input_ids[n:]] for r, n in zip(own, third, strict=True)]
        others = [Result(SimpleNamespace(input_ids=p), r.tokens, r.scores) for p, r in zip(prompts, own, strict=True)]
        missed = rms([r.logprobs for r in own], base.expected(kind, folders.get(name), torch.float32, others))
        print(f"{name}: {ours:.4f} against {theirs:.4f}, and {missed:.4f} on another prefix")
        assert ours <= 2 * theirs < missed


def test_groups_on_nested_prefixes_beside_long_and_short_prompts(served, monkeypatch):
    (base, folders), plans, plan_work = served, [], triton_backend.plan_work
    harness, requests = base.serve(folders, max_running=64, kv_memory=KV_MEMORY), traffic(base.folder)
    monkeypatch.setattr(triton_backend, "plan_work", lambda *step: plans.append(plan_work(*step)) or plans[-1])
    results = harness.run(
        [
            harness.request(ids, name, max_new_tokens=30 + n % 20, seed=n, **SCORED)
            for n, (name, ids) in enumerate(requests)
        ]
    )
    assert any(np.bincount(plan.entries[0]).max() >= 3 for plan in plans), "No row was in tiles of two shared prefixes."
    assert any(plan.items[5].max() >= 3 for plan in plans), "No long sequence was split."
    check(base, folders, [name for name, _ in requests], results)


def test_the_same_over_http_from_clients_that_come_and_go(served):
    base, folders = served
    sizes = "--kv-memory", f"{KV_MEMORY >> 20}MiB", "--adapter-memory", "512MiB", "--host-adapter-memory", "512MiB"
    requests = traffic(base.folder) * 2

    def generate(n):
        name, ids = requests[n]
        reply = server.generate(input_ids=ids, adapter_id=name, max_new_tokens=20 + n % 50, seed=n, **sampling)
        scores = [SimpleNamespace(logprob=each) for each in reply["output_logprobs"]]
        cached = reply["usage"]["cached_tokens"]
        return Result(SimpleNamespace(input_ids=ids), reply["output_ids"], scores, cached_tokens=cached)

    sampling = SCORED | {"ignore_eos": True}
    with serve(base.folder, "--device", DEVICE, "--max-running", 64, *sizes) as server:
        for name, folder in folders.items():
            server.add(name, folder)
        with ThreadPoolExecutor(48) as clients:
            results = list(clients.map(generate, range(len(requests))))
    assert sum(result.cached_tokens >= 512 for result in results) > len(results) / 2
    check(base, folders, [name for name, _ in requests], results)
