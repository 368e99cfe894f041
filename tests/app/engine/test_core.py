"""The whole engine against transformers with PEFT."""

import random

import pytest
import torch

from loramux.app.api.http.errors import STATUS
from loramux.app.common.messages import Cancel, EngineSettings
from loramux.app.engine.span import PAGE_SIZE
from loramux.lora.memory import pool
from loramux.lora.memory.extents import aligned
from tests.support.engine.harness import Harness
from tests.support.models.tiny import VOCAB, load_oracle, make_adapter, oracle_logprobs

RANKS = {"r1": 1, "r7": 7, "r16": 16, "r64": 64}
NAMES = [None, *RANKS]
PAGE_BYTES = 2 * 2 * PAGE_SIZE * 2 * 16 * 4  # layers, K and V, positions, heads, head size, float32
INVOCATION = [200, 201]


@pytest.fixture(scope="module")
def folders(model_folder, tmp_path_factory):
    configs = {name: {"r": rank} for name, rank in RANKS.items()} | {"alora": {"alora_invocation_tokens": INVOCATION}}
    return {
        name: make_adapter(model_folder, tmp_path_factory.mktemp(name), seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture(scope="module")
def check(model_folder, folders):
    oracles = {name: load_oracle(model_folder, folders.get(name)) for name in [None, *folders]}

    def check(results):
        for result in results:
            request = result.request
            assert result.finish == "length"
            assert len(result.tokens) == request.sampling.max_new_tokens
            expected = oracle_logprobs(oracles[request.adapter and request.adapter.key], result.ids)
            torch.testing.assert_close(result.logprobs, result.expected(expected), atol=1e-3, rtol=0)
            if request.sampling.temperature == 0:
                assert result.tokens == expected[len(request.input_ids) - 1 : -1].argmax(1).tolist()

    check.oracles = oracles
    return check


@pytest.fixture(params=[False, True], ids=["serial", "overlapped"])
def start(request, model_folder, folders):
    def start(**settings):
        settings = {"adapter_memory": 8 << 20, "kv_memory": 200 * PAGE_BYTES, "max_step_tokens": 512} | settings
        return Harness(EngineSettings(model_folder=str(model_folder), **settings), folders, overlap=request.param)

    return start


def prompt(length, seed):
    return random.Random(seed).choices(range(2, 200), k=length)


def test_mixed_ranks_through_chunked_prompts(start, check):
    harness = start(max_step_tokens=23, max_running=16)
    harness.engine.executor.warm()  # which must leave no trace
    requests = [
        harness.request(prompt(1 + 13 * n, n), name, logprobs=True, prompt_logprobs=n % 2 == 0)
        for n, name in enumerate(NAMES * 2)
    ]
    results = harness.run(requests)
    check(results)
    for result in results[::2]:
        assert len(result.prompt_scores) == len(result.request.input_ids) - 1
    assert (harness.load.running, harness.load.waiting, harness.load.used_pages) == (0, 0, 0)


def test_the_oracle_tells_a_tenth_of_the_scale(start, model_folder, folders):
    harness = start()
    [result] = harness.run([harness.request(prompt(30, 0), "r1", logprobs=True, prompt_logprobs=True)])
    wrong = load_oracle(model_folder, folders["r1"])
    for module in wrong.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling["default"] *= 1.1
    assert (result.logprobs - result.expected(oracle_logprobs(wrong, result.ids))).abs().max() > 1e-2


def test_cached_prefixes_belong_to_one_adapter_and_salt(start, check):
    harness, ids = start(), prompt(40, 0)
    first = harness.run([harness.request(ids, name, logprobs=True, max_new_tokens=12) for name in NAMES])
    assert [result.cached_tokens for result in first] == [0] * 5
    again = harness.run(
        [harness.request([*result.ids, 9], name, logprobs=True) for result, name in zip(first, NAMES, strict=True)]
    )
    assert [result.cached_tokens for result in again] == [48] * 5  # the third page was generated
    salted, scored = harness.run(
        [
            harness.request(ids, "r7", cache_salt="tenant", logprobs=True),
            harness.request(ids, "r7", logprobs=True, prompt_logprobs=True),
        ]
    )
    assert (salted.cached_tokens, scored.cached_tokens, len(scored.prompt_scores)) == (0, 0, 39)
    check([*first, *again, salted, scored])


def test_samples_of_one_prompt_compute_it_once(start, check):
    harness, ids = start(), prompt(100, 0)
    results = harness.run([harness.request(ids, "r7", temperature=1, seed=n, logprobs=True) for n in range(4)])
    assert [result.cached_tokens for result in results] == [0, 96, 96, 96]
    assert len({tuple(result.tokens) for result in results}) == 4
    check(results)


def test_alora_shares_the_bases_prefix_up_to_its_invocation(start, check):
    harness, ids = start(), prompt(40, 0) + INVOCATION + prompt(30, 1)
    results = [
        harness.run([harness.request(ids, name, adapter_start=40 if name else 0, logprobs=True, **more)])[0]
        for name, more in [(None, {}), ("alora", {}), ("alora", {}), (None, {}), ("alora", {"prompt_logprobs": True})]
    ]
    assert [result.cached_tokens for result in results] == [0, 32, 64, 64, 0]
    check(results)


def test_preemption_changes_no_result(start, check):
    def requests(harness):
        sampled = {"temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
        return [
            harness.request(
                prompt(10 + 3 * n, n), name, max_new_tokens=50, seed=n, logprobs=True, prompt_logprobs=True, **more
            )
            for n, (name, more) in enumerate(zip(NAMES, [{}, sampled, {}, sampled, sampled], strict=True))
        ]

    tight, roomy = start(kv_memory=11 * PAGE_BYTES, max_step_tokens=20), start()
    results = tight.run(requests(tight))
    assert tight.load.preemptions > 0
    assert [result.tokens for result in results] == [result.tokens for result in roomy.run(requests(roomy))]
    check(results)


def test_eviction_and_compaction_leave_no_trace(start, check, monkeypatch):
    monkeypatch.setattr(pool, "PIECE", 100_000)
    sizes = {name: aligned(adapter.size) for name, adapter in start().adapters.items()}
    harness = start(adapter_memory=sizes["r64"] + sizes["r7"])
    residents = harness.engine.runner.pool
    results = harness.run([harness.request(prompt(20, 0), "r64", logprobs=True)])
    results += harness.run([harness.request(prompt(20, 1), "r16", logprobs=True)])  # takes the larger one's place
    assert (harness.evicted, residents["r16"].offset) == (["r64"], 0)

    results.append(harness.submit(harness.request(prompt(20, 2), "r7", logprobs=True, max_new_tokens=40)))
    while len(results[-1].tokens) < 3:
        harness.step()
    assert residents["r7"].offset > 0
    results += harness.run([harness.request(prompt(20, 3), "r64", logprobs=True)])  # moves r7 while it decodes
    assert residents["r7"].offset == 0

    results += harness.run([harness.request(prompt(9, n), name, logprobs=True) for n, name in enumerate(NAMES * 2)])
    check(results)


def test_stop_tokens_scoring_alone_and_alternatives(start, check):
    harness, ids = start(), prompt(20, 0)
    [free] = harness.run([harness.request(ids, "r16", top_logprobs=3, logprobs=True)])
    top = oracle_logprobs(check.oracles["r16"], free.ids)[19:-1].topk(3)
    assert [[id for id, _ in score.top] for score in free.scores] == top.indices.tolist()

    stop = free.tokens[2]
    stopped, held, scored, single = harness.run(
        [
            harness.request(ids, "r16", stop_token_ids=[stop]),
            harness.request(ids, "r16", stop_token_ids=[stop], min_new_tokens=8),
            harness.request(ids, "r16", max_new_tokens=0, prompt_logprobs=True, top_logprobs=2),
            harness.request(ids[:1], max_new_tokens=0, prompt_logprobs=True),
        ]
    )
    assert (stopped.finish, stopped.tokens) == ("stop", free.tokens[: free.tokens.index(stop) + 1])
    assert held.finish == "length" and stop not in held.tokens
    assert [len(score.top) for score in scored.prompt_scores] == [2] * 19
    assert (single.finish, single.tokens, single.prompt_scores) == ("length", [], [])
    check([scored])


def test_long_prompts_are_scored_in_pieces_and_no_step_is_wasted(start, check):
    harness = start()
    check(harness.run([harness.request(prompt(400, 0), "r7", max_new_tokens=3, logprobs=True, prompt_logprobs=True)]))
    assert harness.load.steps == 3
    [result] = harness.run([harness.request(prompt(510, 1), max_new_tokens=100)])
    assert (result.finish, len(result.tokens)) == ("length", 2)


def test_bad_and_cancelled_requests_harm_no_others(start, check):
    harness = start()
    broken = harness.adapters["r16"]
    harness.host[broken.offset + broken.size // 2 : broken.offset + broken.size] = 0xFF  # NaN
    good = [harness.submit(harness.request(prompt(20, n), name, logprobs=True)) for n, name in enumerate([None, "r7"])]
    bad = [
        harness.submit(request)
        for request in [
            harness.request([]),
            harness.request([VOCAB]),
            harness.request([-1]),
            harness.request([5] * 512),
            harness.request(prompt(30, 0), "r16"),
            harness.request(prompt(30, 0), "r16", temperature=1.0, top_p=0.5, logprobs=True),
        ]
    ]
    cancelled = harness.submit(harness.request(prompt(20, 5), "r64", max_new_tokens=100))
    for _ in range(3):
        harness.step()
    harness.engine.handle(Cancel(cancelled.request.id))
    good += harness.run([harness.request(prompt(3 + n, n), logprobs=True) for n in range(6)])  # in their pages
    assert [STATUS[result.failure.code] for result in bad] == [422, 400, 400, 422, 422, 422]
    assert cancelled.finish == "cancelled"
    check(good)
