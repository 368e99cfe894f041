"""On a GPU, at an 8B model's width: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import pytest
import torch

from tests.support.adapters.kinds import KINDS, Kind, misscaled
from tests.support.engine.wide_llama import KV_BYTES_A_TOKEN, RANKS, SCORED, errors, rms

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
GROUPS = 4


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_ranks_and_base_rows_in_one_batch(base, backend, tmp_path):
    folders = {name: kind.write(base.folder, tmp_path / name, seed) for seed, (name, kind) in enumerate(RANKS.items())}
    harness = base.serve(folders, lora_backend=backend, kv_memory=2720 * KV_BYTES_A_TOKEN)
    names = [None, *RANKS]
    prompts = [Kind().prompt(base.folder, 500, seed) for seed in range(len(names))]

    def wave(prompts, **sampling):
        return harness.run(
            [harness.request(ids, name, **SCORED, **sampling) for name, ids in zip(names, prompts, strict=True)]
        )

    long = wave(prompts, max_new_tokens=1, prompt_logprobs=True)  # one step, too large for a graph
    decoded = wave(prompts, max_new_tokens=120)  # outgrows the KV cache
    short = wave([ids[-131:] for ids in prompts], max_new_tokens=1, prompt_logprobs=True)  # a graph cut at attention
    assert all(result.cached_tokens >= 480 for result in decoded)
    assert harness.load.preemptions > 0

    failed = []
    for n, name in enumerate(names):
        kind, folder = RANKS.get(name, Kind()), folders.get(name)
        for stage, results in {"long": long, "decoded": decoded, "short": short}.items():
            ours, theirs = errors(base, kind, folder, [results[n]])
            print(f"{base.quantize} {backend} {name} {stage}: {ours:.4f} against {theirs:.4f}")
            failed += [] if ours <= 2 * theirs else [(name, stage)]
        if folder:
            results = [long[n], decoded[n], short[n]]
            wrong = base.expected(kind, misscaled(folder, tmp_path / f"{name} wrong"), torch.float32, results)
            missed, bound = (
                rms([result.logprobs for result in results], wrong),
                2 * errors(base, kind, folder, results)[1],
            )
            print(f"{base.quantize} {backend} {name}, scale off by 10%: {missed:.4f} against a bound of {bound:.4f}")
            failed += [] if missed > bound else [(name, "a wrong scale passes")]
    assert not failed


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_kind_beside_plain_and_base_rows(base, group, tmp_path):
    kinds = {"plain": KINDS["plain"]} | dict(list(KINDS.items())[group::GROUPS])
    folders = {
        name: kind.write(base.oracle_folder, tmp_path / name, seed) for seed, (name, kind) in enumerate(kinds.items())
    }
    harness, kinds = base.serve(folders), kinds | {None: Kind()}

    def wave(length, **sampling):
        prompts = {name: kind.prompt(base.folder, length, seed) for seed, (name, kind) in enumerate(kinds.items())}
        starts = {name: kinds[name].adapter_start(ids) for name, ids in prompts.items()}
        return harness.run(
            [
                harness.request(ids, name, adapter_start=starts[name], prompt_logprobs=True, **SCORED, **sampling)
                for name, ids in prompts.items()
            ]
        )

    waves = wave(180, max_new_tokens=1), wave(60, max_new_tokens=80)
    failed = {}
    for (name, kind), *results in zip(kinds.items(), *waves, strict=True):
        ours, theirs = errors(base, kind, folders.get(name), results)
        print(f"{base.quantize} {name}: {ours:.4f} against {theirs:.4f}")
        if not ours <= 2 * theirs:
            failed[name] = ours, theirs
    assert not failed


@pytest.mark.parametrize("requests", [20, 60, 110, 200])
def test_batches_of_every_tuned_size(base, requests, tmp_path):
    kinds = {"rank 7": RANKS["rank 7"], "rank 64": RANKS["rank 64"], None: Kind()}
    folders = {name: kind.write(base.folder, tmp_path / name) for name, kind in kinds.items() if name}
    harness, names = base.serve(folders, max_running=256, kv_memory=16384 * KV_BYTES_A_TOKEN), list(kinds)
    prompts = [Kind().prompt(base.folder, 24 + n % 9, seed=n) for n in range(requests)]
    results = harness.run(
        [harness.request(ids, names[n % 3], max_new_tokens=24, seed=n, **SCORED) for n, ids in enumerate(prompts)]
    )
    for n, (name, kind) in enumerate(kinds.items()):
        own = results[n::3]
        ours, theirs = errors(base, kind, folders.get(name), own[:4] + own[-3:])
        print(f"{base.quantize} {requests} requests, {name}: {ours:.4f} against {theirs:.4f}")
        assert ours <= 2 * theirs
