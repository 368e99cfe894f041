"""Constrained sequences in the engine, against PEFT's logprobs under the masks of another regex library."""

import random
import signal
from functools import cache

import pytest
import torch

from loramux.app.common.messages import Cancel
from loramux.app.engine import core
from loramux.app.engine.structured_output import client
from tests.support.engine.constraints import allowed, grammar, text_of
from tests.support.models.tiny import EOS, VOCAB, load_oracle, oracle_logprobs

PAGE_BYTES = 8192
PATTERNS = [r"[a-f]{20,40}", r"(yes|no|maybe)(, [0-9]{1,3}){6}\.", r'"[ -~]{30}"', r"([A-Z][a-z]+ ){9}"]
SAMPLED = {"temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
STOPS = {"stop_token_ids": [EOS], "max_new_tokens": 45}


@pytest.fixture
def start(start_guided):
    return lambda overlap=True, **own: start_guided(overlap, **{"kv_memory": 200 * PAGE_BYTES} | own)


@pytest.fixture(scope="module")
def check(model_folder, adapter):
    oracle = cache(lambda adapted: load_oracle(model_folder, adapter if adapted else None))

    def check(results):
        for result in results:
            request, sampling = result.request, result.request.sampling
            assert result.finish == ("stop" if result.tokens[-1] == EOS else "length")
            raw = oracle_logprobs(oracle(bool(request.adapter)), result.ids)
            rows, tokens = raw[len(request.input_ids) - 1 : -1], torch.tensor(result.tokens)[:, None]
            if request.grammar:
                rows = rows.masked_fill(~allowed(request.grammar.text, result.tokens, VOCAB), -torch.inf)
                assert rows.gather(1, tokens).isfinite().all()
            if not sampling.temperature:
                assert result.tokens == rows.argmax(1).tolist()
            expected = rows.log_softmax(1).gather(1, tokens)[:, 0]
            expected = expected if sampling.processed_logprobs else result.expected(raw)
            torch.testing.assert_close(result.logprobs, expected, atol=1e-3, rtol=0)

    return check


def mixed(harness, model_folder):
    """Every pattern and none, greedy and sampled, with raw and processed logprobs."""
    kinds = [{"prompt_logprobs": True}, SAMPLED, {"temperature": 1.0, "processed_logprobs": True}]
    requests = []
    for n in range(10):
        pattern, ids = [*PATTERNS, None][n % 5], random.Random(n).choices(range(2, 200), k=5 + 3 * n)
        settings = {"grammar": pattern and grammar(model_folder, pattern), "seed": n, "logprobs": True}
        requests.append(harness.request(ids, "a" if n % 2 else None, **settings, **STOPS, **kinds[n % 3]))
    return requests


@pytest.mark.soak
def test_late_masks_and_preemption_change_no_result(start, check, model_folder, monkeypatch):
    monkeypatch.setattr(core, "MASK_GRACE", 60)
    calm = start(overlap=False)
    expected = calm.run(mixed(calm, model_folder))
    check(expected)

    monkeypatch.setattr(core, "MASK_GRACE", 0)
    rng, receive = random.Random(0), client.GrammarProcess.receive
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *args: receive(*args) if rng.random() < 0.3 else [])
    for overlap in (False, True):
        tight = start(overlap, kv_memory=14 * PAGE_BYTES, max_step_tokens=20)
        missed = tight.record_missed_masks()
        results = tight.run(mixed(tight, model_folder))
        assert tight.load.preemptions > 0 and len(missed) > 20
        for result, other in zip(results, expected, strict=True):
            assert (result.tokens, result.finish) == (other.tokens, other.finish)
            torch.testing.assert_close(result.logprobs, other.logprobs, atol=1e-3, rtol=0)


def test_the_batch_goes_on_while_the_grammars_stall_and_after_they_crash(start, check, model_folder):
    harness = start()

    def submit(pattern=None, count=12):
        own = pattern and grammar(model_folder, pattern)
        return harness.submit(harness.request([5, 6], "a", grammar=own, logprobs=True, max_new_tokens=count))

    def run_until(condition):
        while not condition():
            harness.step()

    running = submit("[a-z]{99}", 30)
    run_until(lambda: running.tokens)
    process = harness.engine.structured_output.worker.process
    process.send_signal(signal.SIGSTOP)
    compiling, free, steps = submit("[0-9]{99}"), submit(), harness.load.steps
    run_until(lambda: free.finish)
    assert harness.load.steps - steps <= 13 and (running.finish, compiling.tokens) == (None, [])
    process.send_signal(signal.SIGCONT)
    harness.run()

    lost, spared = submit("[a-z]{99}", 90), submit(count=20)
    run_until(lambda: lost.tokens)
    process.kill()
    harness.run()
    assert lost.failure.code == "grammar_process_failed"
    later = submit("[a-z]{99}")
    harness.run()
    check([running, compiling, free, spared, later])


def test_a_request_does_not_wait_for_its_grammar_forever(start, model_folder, monkeypatch):
    harness = start(max_queue_wait=0.05)
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *_: [])
    [result] = harness.run([harness.request([5], grammar=grammar(model_folder, "a+"))])
    assert result.failure.code == "queue_timeout"


def test_a_grammar_process_that_cannot_start_fails_only_its_request(start, model_folder, monkeypatch):
    monkeypatch.setattr(client, "COMMAND", (str(model_folder / "missing"),))
    harness = start()
    failed, free = harness.run([harness.request([5], grammar=grammar(model_folder, "a+")), harness.request([5])])
    assert (failed.failure.code, free.finish) == ("grammar_process_failed", "length")


def test_cancelling_at_any_moment_harms_no_other(start, check, model_folder):
    harness, rng = start(kv_memory=14 * PAGE_BYTES, max_running=6), random.Random(0)
    harness.run([harness.request([5], grammar=grammar(model_folder, "a"))])
    results = [harness.submit(request) for request in mixed(harness, model_folder) + mixed(harness, model_folder)]
    doomed = rng.sample(results, 14)
    while harness.engine.busy:
        if doomed and rng.random() < 0.3:
            harness.engine.handle(Cancel(doomed.pop().request.id))
        harness.step()
    spared = [result for result in results if result.finish != "cancelled"]
    assert 6 <= len(spared) < 20
    check(spared)


def test_a_text_ends_only_when_complete_and_always_when_it_cannot_go_on(start, model_folder):
    harness = start()
    eager = {"logit_bias": {EOS: 100.0}, "stop_token_ids": [EOS]}
    cases = [
        ("a{3,}", eager, "aaa", "stop"),
        ("a{3,}", eager | {"min_new_tokens": 5}, "aaaaa", "stop"),
        ("a{3,4}", eager | {"min_new_tokens": 7}, "aaaa", "stop"),
        ("a{3,}", eager | {"stop_token_ids": []}, "a" * 8, "length"),  # as with ignore_eos
        ("a{3,4}", eager | {"stop_token_ids": []}, "aaaa", "stop"),
        ("a{20}", eager, "a" * 8, "length"),
        ("", {}, "", "stop"),
    ]
    results = harness.run([harness.request([5], grammar=grammar(model_folder, case[0]), **case[1]) for case in cases])
    assert [(text_of(result.tokens), result.finish) for result in results] == [case[2:] for case in cases]
